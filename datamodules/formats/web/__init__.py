"""Sets of captioned clips cut from web videos, with up to hundreds of millions of rows."""
