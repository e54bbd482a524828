"""What the pages that show a corpus share. They are single files that load nothing and run no script."""

import base64
import io
from html import escape
from typing import Any

_MOST_PIXELS = 224
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 72rem; padding: 0 1rem; color: #1c1c1c }
h1 { font-size: 1.3rem; overflow-wrap: anywhere }"""


def document(title: str, style: str, body: str) -> str:
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{escape(title)}</title><style>{_STYLE}{style}</style></head><body>
<h1>{escape(title)}</h1>
{body}</body></html>
""".encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.


def image(pixels: Any, kind: str) -> str:
    """`kind` is its class. A large `frame` is shrunk and compressed, and anything else is exact."""
    from PIL import Image

    picture, file = Image.fromarray(pixels), io.BytesIO()
    if is_large := kind == "frame" and max(picture.size) > 64:
        picture.thumbnail((_MOST_PIXELS, _MOST_PIXELS))
    picture.save(file, format := "jpeg" if is_large else "png")
    encoded = base64.b64encode(file.getvalue()).decode()
    return f'<img class="{kind}" alt="{kind}" src="data:image/{format};base64,{encoded}">'
