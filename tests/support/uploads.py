"""The multipart uploads in a bucket of the loopback S3, as another client sees them."""


def client_of(store):
    import boto3

    options = store.storage_options
    keys = {name: options[name] for name in ("aws_access_key_id", "aws_secret_access_key")}
    return boto3.client("s3", endpoint_url=options["aws_endpoint"], region_name="us-east-1", **keys)


def open_uploads(store):
    listed = client_of(store).list_multipart_uploads(Bucket=store.uri.split("/")[2])
    return sorted(upload["Key"] for upload in listed.get("Uploads", ()))
