from tests.stores import bucket, gcs_server, moto_server, s3, s3_proxy, seaweedfs_server  # noqa: F401
