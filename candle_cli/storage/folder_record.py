from candle_cli.storage.records import (  # noqa: F401  FORWARD
    RUN_RECORD,
    FileRecord,
    FolderRecord,
    changed_files,
    require_finished,
)
from candle_cli.storage.records import verify_folder as inspect_folder  # noqa: F401  FORWARD
