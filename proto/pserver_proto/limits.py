"""Limits well above real use. Past one, a request is refused before anything is allocated."""

MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 32
MAX_VALUES = 1 << 40  # in one parameter
MAX_PARAMETERS = 100_000
MAX_TABLES = 10_000
MAX_ROW_VALUES = 1 << 16
MAX_SHARD_ROWS = (1 << 31) - 1  # of one table
MAX_MIN_COUNT = 1 << 20
MAX_LOCAL_STEPS = 1 << 32  # in one push
MAX_TRAINERS = 1024
MAX_QUEUES = 100_000  # names of Client.tasks, and shared loaders
MAX_TASKS = 1 << 62  # in one queue
MAX_TASKS_AT_ONCE = 1 << 16
MAX_SHARDS = 1024
MAX_BACKUPS = 8  # of one shard
MAX_LANES = 4096  # on one shard: one for each trainer and reader
MAX_MESSAGE_BYTES = 256 << 20  # a gRPC message, or a frame
