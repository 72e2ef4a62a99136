"""The benchmarks' tables. Most have `id`, `text`, and `v` with an IVF_PQ index `v_idx`."""

import lance
import numpy as np
import pyarrow as pa
from benchlib import cached
from lance.file import LanceFileReader

from raylance.cli.sample_table import with_payload, write_mixture

MODEL = "FacebookAI/xlm-roberta-base"


def mixture(folder, rows=None, dimensions=256):
    def build(path):
        dataset = write_mixture(path, rows or 1_000_000, dimensions)
        dataset.create_index("v", "IVF_PQ", num_partitions=256, num_sub_vectors=dimensions // 8)

    shape = f"-{rows or 1_000_000}x{dimensions}" if rows or dimensions != 256 else ""
    return cached(folder / f"mixture{shape}.lance", build)


def longer_mixture(base, times):
    """`times` the rows of a mixture table, indexed with its model."""
    source = lance.dataset(base)

    def build(path):
        dimensions = source.schema.field("v").type.list_size
        index_like(write_mixture(path, times * source.count_rows(), dimensions), base)

    return base if times == 1 else cached(base.with_stem(f"{base.stem}-times{times}"), build)


def two_mixtures(folder):
    """The mixture table with `w`, the same vectors dealt to other rows, and a skewed `price`."""
    base = mixture(folder)

    def build(path):
        data, rng = lance.dataset(base).to_table(), np.random.default_rng(2)
        data = data.append_column("w", data["v"].take(rng.permutation(len(data))))
        data = data.append_column("price", pa.array(rng.lognormal(3, 2, len(data))))
        dataset = lance.write_dataset(data, path, max_rows_per_file=50_000)
        for column in "vw":
            index_like(dataset, base, column)
        dataset.create_scalar_index("price", "BTREE")

    return cached(folder / "two-mixtures.lance", build)


def year_of_days(folder):
    """The mixture table as 365 daily fragments, with a time `ts` that has a BTREE."""
    base = mixture(folder)

    def build(path):
        data = lance.dataset(base).to_table()
        rows_a_day = -(-len(data) // 365)
        seconds = (np.arange(len(data)) * 86_400 // rows_a_day).astype("m8[s]")
        data = data.append_column("ts", pa.array(np.datetime64("2026-01-01", "us") + seconds))
        dataset = lance.write_dataset(data, path, max_rows_per_file=rows_a_day)
        index_like(dataset, base)
        dataset.create_scalar_index("ts", "BTREE")

    return cached(folder / "year-of-days.lance", build)


def events(folder, rows=4_000_000):
    """Narrow rows in 80 fragments, with two BTREE indices and a BITMAP."""

    def build(path):
        rng = np.random.default_rng(0)
        columns = {"user": rng.integers(10**6, size=rows), "kind": rng.integers(50, size=rows)}
        data = pa.table({"id": np.arange(rows), **columns, "value": rng.normal(size=rows)})
        dataset = lance.write_dataset(data, path, max_rows_per_file=rows // 80)
        for column, kind in {"id": "BTREE", "user": "BTREE", "kind": "BITMAP"}.items():
            dataset.create_scalar_index(column, kind)

    return cached(folder / f"events-{rows}.lance", build)


def lancedb_defaults(folder, rows=None):
    """99 daily appends of short vectors, with the few partitions that LanceDB gives them."""
    rows = rows or 198_000

    def build(path):
        dataset = write_mixture(path, rows, 64, fragment_rows=rows // 99)
        dataset.create_index("v", "IVF_PQ", num_partitions=21, num_sub_vectors=4)

    return cached(folder / f"lancedb-{rows}.lance", build)


def real_embeddings(folder, rows=None):
    """A language model's token embeddings, 250,002 of 768 dimensions, in the model's order."""

    def build(path):
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open

        with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as weights:
            vectors = weights.get_tensor("roberta.embeddings.word_embeddings.weight")[:rows]
        size = -(-len(vectors) // 20)
        batches = [with_payload(vectors[i : i + size], i) for i in range(0, len(vectors), size)]
        dataset = lance.write_dataset(pa.Table.from_batches(batches), path, max_rows_per_file=size)
        dataset.create_index("v", "IVF_PQ", num_partitions=256, num_sub_vectors=48)

    return cached(folder / f"real-{rows or 'all'}.lance", build)


def centroids(path):
    return np.stack(lance.dataset(path).centroids(index_name="v_idx").to_numpy(False))


def index_like(dataset, path, column="v"):
    """Have stock Lance index `dataset` with the centroids and codebook of the table at `path`."""
    model = centroids(path)
    [file] = path.glob("_indices/*/auxiliary.idx")
    reader = LanceFileReader(str(file))
    sub_vectors = reader.metadata().schema.field("__pq_code").type.list_size
    # pylance has no call for the codebook, which ends this buffer.
    codebook = np.frombuffer(reader.read_global_buffer(2)[-256 * model[0].nbytes :], np.float32)
    dataset.create_index(
        column,
        "IVF_PQ",
        num_partitions=len(model),
        num_sub_vectors=sub_vectors,
        ivf_centroids=model,
        pq_codebook=codebook.reshape(sub_vectors, 256, -1),
    )
