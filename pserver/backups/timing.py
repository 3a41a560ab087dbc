"""How long the copies of a shard wait for each other, in seconds."""

FOLLOW = 0.25  # a primary holds each of a backup's calls this long
# Silence counts only while the daemon that hears nothing is itself running. If each is cut off from
# the other, the backup acts first, in case the trainers have lost the primary too.
SILENT_PRIMARY = 2.0
SILENT_BACKUP = 2.4
TAKEOVER = 5.0  # from a primary's failure, by which its successor is in the record
# A backup may call regularly and yet apply nothing, when it compiles or when its lane is cut.
STALLED_BACKUP = 15.0
STALLED_COPY = 120.0
