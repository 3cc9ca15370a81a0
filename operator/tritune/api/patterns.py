"""The patterns that text fields must match, each with what it asks in words."""

WINDOW = r"^[1-9][0-9]*[mhd]$"
OBJECT_NAME = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"
SHORT_NAME = r"^[A-Za-z0-9][-._A-Za-z0-9]*$"
MODEL_NAME = r"^[^/.\x00-\x1f][^/\x00-\x1f]*$"
CONFIG_PATH = r"^[a-z0-9_]+(\.[a-z0-9_]+)*$"
ENGINE_KEY = r"^[-A-Za-z0-9_]+(\.[-A-Za-z0-9_]+)*$"
DATA_KEY = r"^[-._a-zA-Z0-9]+$"
ABSOLUTE_PATH = r"^/"
MOUNT_PATH = r"^/."
STORAGE_URI = r"^(s3|gs|as)://.+"
QUANTITY = r"^[0-9]+(\.[0-9]+)?(m|k|[MGTP]|[KMGTP]i)?$"
VARIABLE_NAME = r"^[-._a-zA-Z][-._a-zA-Z0-9]*$"

IN_WORDS = {
    SHORT_NAME: "use letters, digits, '-', '_' and '.', with a letter or digit first",
    WINDOW: "give whole minutes, hours or days, such as 30m, 12h or 7d",
    OBJECT_NAME: "use only a-z, 0-9, '-' and '.', with a letter or digit at each end",
    MODEL_NAME: "give the name of the model's folder, with no slash, control character or leading dot",
    CONFIG_PATH: "give the config's field names with dots between, such as optimization.cuda.graphs",
    ENGINE_KEY: "give the key with dots between nested ones, such as kv_cache_config.max_tokens",
    DATA_KEY: "use only ASCII letters, digits, '-', '_' and '.'",
    ABSOLUTE_PATH: "start it with /",
    MOUNT_PATH: "give a folder below /, such as /data",
    STORAGE_URI: "start it with s3://, gs:// or as://",
    QUANTITY: "write a quantity, such as 2, 500m or 4Gi",
    VARIABLE_NAME: "use only ASCII letters, digits, '-', '_' and '.', and start with no digit",
}
