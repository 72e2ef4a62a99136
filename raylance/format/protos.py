"""The few fields of Lance's protobuf messages that raylance uses. Others pass through unread."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Field name -> (number, type); a type in a list is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Manifest": {
        "index_section": (6, "uint64"),
        "reader_flags": (9, "uint64"),
        "writer_flags": (10, "uint64"),
        "max_fragment_id": (11, "uint32"),
        "transaction_file": (12, "string"),
        "writer_version": (13, "WriterVersion"),
        "transaction_section": (23, "uint64"),
    },
    "WriterVersion": {"library": (1, "string"), "version": (2, "string")},
    "IndexSection": {"indices": (1, ["IndexMetadata"])},
    "IndexMetadata": {
        "uuid": (1, "Uuid"),
        "fields": (2, ["int32"]),
        "name": (3, "string"),
        "dataset_version": (4, "uint64"),
        "fragment_bitmap": (5, "bytes"),
        "details": (6, "Details"),
        "index_version": (7, "int32"),
        "created_at": (8, "uint64"),
        "base_id": (9, "uint32"),
        "files": (10, ["IndexFile"]),
    },
    "Uuid": {"value": (1, "bytes")},
    "Details": {"type_url": (1, "string"), "value": (2, "bytes")},
    "VectorDetails": {"target_partition_size": (2, "uint64"), "hints": (9, ["Hint"])},
    "Hint": {"key": (1, "string"), "value": (2, "string")},
    "IndexFile": {"path": (1, "string"), "size": (2, "uint64")},
    "Ivf": {
        "float_centroids": (1, "bytes"),
        "offsets": (2, ["uint64"]),
        "lengths": (3, ["uint32"]),
        "centroids": (4, "Tensor"),
    },
    "LegacyIndex": {"vector": (5, "LegacyVector")},
    "LegacyVector": {"dimension": (2, "uint32"), "stages": (3, ["Stage"]), "metric": (4, "int32")},
    "Stage": {"ivf": (2, "Ivf"), "pq": (3, "Pq")},
    "Pq": {
        "num_bits": (1, "uint32"),
        "num_sub_vectors": (2, "uint32"),
        "float_codebook": (4, "bytes"),
        "codebook": (5, "Tensor"),
    },
    "Tensor": {"data_type": (1, "int32"), "shape": (2, ["uint32"]), "data": (3, "bytes")},
    "Column": {"pages": (2, ["Page"])},
    "Page": {
        "buffer_offsets": (1, ["uint64"]),
        "buffer_sizes": (2, ["uint64"]),
        "rows": (3, "uint64"),
        "encoding": (4, "Encoding"),
    },
    "Encoding": {"direct": (2, "DirectEncoding")},
    "DirectEncoding": {"described": (1, "Details")},
    "ArrayEncoding": {
        "list": (4, "ListEncoding"),
        "binary": (6, "BinaryEncoding"),
        "dictionary": (7, "DictionaryEncoding"),
    },
    "ListEncoding": {"null_adjustment": (2, "uint64"), "items": (3, "uint64")},
    "BinaryEncoding": {"null_adjustment": (3, "uint64")},
    "DictionaryEncoding": {"entries": (3, "uint32")},
    "PageLayout": {
        "mini_block": (1, "MiniBlock"),
        "constant": (2, "ConstantLayout"),
        "full_zip": (3, "FullZip"),
    },
    "MiniBlock": {
        "dictionary": (4, "Compression"),
        "entries": (5, "uint64"),
        "index_depth": (8, "uint32"),
        "items": (9, "uint64"),
    },
    "ConstantLayout": {"items": (9, "uint64")},
    "FullZip": {
        "repetition_bits": (1, "uint32"),
        "definition_bits": (2, "uint32"),
        "offset_bits": (4, "uint32"),
        "values": (7, "Compression"),
    },
    "Compression": {"variable": (2, "bytes"), "general": (10, "bytes")},
    "RowIds": {"segments": (1, ["U64Segment"])},
    "RowVersions": {"runs": (1, ["VersionRun"])},
    "VersionRun": {"span": (1, "U64Segment"), "version": (2, "uint64")},
    "U64Segment": {"range": (1, "Range"), "array": (5, "PackedArray")},
    "Range": {"start": (1, "uint64"), "end": (2, "uint64")},
    "PackedArray": {"u16": (1, "Offsets"), "u32": (2, "Offsets"), "u64": (3, "Offsets")},
    "Offsets": {"base": (1, "uint64"), "offsets": (2, "bytes")},
}


def _define() -> descriptor_pool.DescriptorPool:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="lance.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            repeated = isinstance(declared, list)
            kind = declared[0] if isinstance(declared, list) else declared
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            added = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
                if repeated:
                    added.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _define()


def message(name: str, serialized: bytes = b"") -> Any:
    """Parse the named message, or make an empty one."""
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name)).FromString(serialized)
