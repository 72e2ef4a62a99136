"""s3fs, set up from Lance's storage options, for copying within S3: Lance has no call for it."""

import os
from functools import lru_cache
from typing import Any


def serves(root: str) -> bool:
    return root.startswith("s3://")


@lru_cache(maxsize=16)
def filesystem(options: tuple[tuple[str, str], ...]) -> Any:
    import s3fs  # slow to import, and most jobs never get here

    # Lance takes each setting from AWS_* variables, then from the options, with or without "aws_".
    environment = [item for item in os.environ.items() if item[0].startswith("AWS_")]
    settings = {key.lower().removeprefix("aws_"): value for key, value in [*environment, *options]}

    def setting(*names: str) -> str | None:
        """Of several spellings, the one that was given last, so that options win."""
        given = [key.lower().removeprefix("aws_") for key, _ in [*environment, *options]]
        return next((settings[key] for key in reversed(given) if key in names), None)

    endpoint, virtual = setting("endpoint", "endpoint_url"), setting("virtual_hosted_style_request")
    if endpoint and virtual == "true":
        # Lance wants the bucket in such an endpoint, and botocore adds it.
        scheme, _, host = endpoint.partition("://")
        endpoint = f"{scheme}://{host.partition('.')[2]}"
    encryption = {
        "ServerSideEncryption": setting("server_side_encryption"),
        "SSEKMSKeyId": setting("sse_kms_key_id"),
    }
    return s3fs.S3FileSystem(
        key=setting("access_key_id"),
        secret=setting("secret_access_key"),
        token=setting("session_token", "token"),
        endpoint_url=endpoint,
        client_kwargs={"region_name": setting("region") or setting("default_region")},
        config_kwargs={"s3": {"addressing_style": "virtual" if virtual == "true" else "path"}},
        s3_additional_kwargs={name: value for name, value in encryption.items() if value},
        use_listings_cache=False,
    )
