"""Writes small PDFs."""

FONTS = """/Font << /Latin << /Subtype /Type1 /BaseFont /Helvetica >>
/Song << /Subtype /Type0 /BaseFont /STSong-Light /Encoding /UniGB-UCS2-H /DescendantFonts [<< /Subtype /CIDFontType0
/BaseFont /STSong-Light /CIDSystemInfo << /Registry (Adobe) /Ordering (GB1) /Supplement 2 >> >>] >> >>"""


def lines(*texts):
    """A page's content, in print small enough to stay on it."""
    size = min(12, 700 / len(texts))
    shown = (
        f"/Latin {size:f} Tf ({text}) '"
        if text.isascii()
        else f"/Song {size:f} Tf <{text.encode('utf-16-be').hex()}> '"
        for text in texts
    )
    return f"BT 20 780 Td {size * 1.1:f} TL {' '.join(shown)} ET"


def pdf(*contents, page="", root="", trailer="", more=()):
    """Objects 1 and 2 are the catalogue and the list of pages. `more` follow from 3."""
    start = 3 + len(more)
    kids = " ".join(f"{start + 2 * index} 0 R" for index in range(len(contents)))
    objects = [f"<< /Type /Catalog /Pages 2 0 R {root} >>", f"<< /Type /Pages /Count {len(contents)} /Kids [{kids}] >>"]
    objects += more
    for content in contents:
        parts = f"/MediaBox [0 0 600 800] /Resources << {FONTS} >> /Contents {len(objects) + 2} 0 R {page}"
        objects.append(f"<< /Type /Page /Parent 2 0 R {parts} >>")
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    body = "%PDF-1.4\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, text in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{text}\nendobj\n"
    return f"{body}{table}trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(body)}\n%%EOF"
