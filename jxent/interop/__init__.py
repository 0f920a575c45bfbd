"""The losses under other libraries' names. Import ``jxent.interop.torch`` or ``jxent.interop.keras``."""
