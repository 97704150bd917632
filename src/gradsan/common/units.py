"""Counts, sizes and dtypes as people read them, the same in findings, summaries and graphs."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def _in_thousands(number: float, *units: str) -> str:
    return f"{number:.3g}{units[0]}" if number < 999.5 or not units[1:] else _in_thousands(number / 1000, *units[1:])


def size_words(size: float) -> str:
    return _in_thousands(size, " B", " kB", " MB", " GB")


def count_words(count: int) -> str:
    """As in 124M."""
    return _in_thousands(count, "", "k", "M", "B")


def dtype_words(dtype: object) -> str:
    """As in `float32`."""
    return str(dtype).removeprefix("torch.")


def number_words(number: float) -> str:
    """As in 65,536, 0.25 or 1e-08."""
    return f"{number:,.0f}" if 100 <= abs(number) < 1e12 else f"{number:.3g}"


def share_words(share: float) -> str:
    """Rounded down, so that only the whole is 100%."""
    return f"{int(100 * share)}%" if share >= 0.01 else f"{100 * share:.2g}%"
