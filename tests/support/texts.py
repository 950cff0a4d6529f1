"""Awkward text, for property tests."""

from hypothesis import strategies as st

PIECES = [
    *" \t\n\r\xa0\u2003\u200d\u0301\x1c\x85\x00\ufffd\u2581.,!?-_@:()'\"ÿ",
    *(
        "  ",
        "refund",
        "Log-In",
        "a.b@c.org",
        "www.x.y/z",
        "HTTP://a",
        "@me",
        "İ",
        "ß",
        "Σ",
        "ſ",
        "K",
    ),
    *("é", "e\u0301", "返金", "नमस्ते", "🙂", "[", "]", "##"),
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join)
