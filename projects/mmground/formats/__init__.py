"""One reader for each annotation format, all giving the same record. Nothing here imports torch."""

from mmground.formats.reading import read_records
from mmground.formats.records import Record, Records

__all__ = ["Record", "Records", "read_records"]
