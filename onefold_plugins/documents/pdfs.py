"""A PDF as text, by page."""

import contextlib
import ctypes
import itertools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import pypdfium2
from pypdfium2 import raw

from agent import Context, ToolError, ToolResult
from onefold_plugins.documents.paging import Pager, counted
lazy from onefold_plugins.documents.images import encoded

PDFIUM = threading.Lock()  # it allows one call at a time in a process, even on different files
RENDERED_SIDE = 1568  # most Claude models scale a longer side down to this
STAMP_CHARACTERS = 100  # a scan may have this much text, such as the scanner's name
SCAN_PIXELS = 500_000
FIGURE_PIXELS = 40_000  # less is an icon or a logo
PICTURE_HOLDERS = frozenset({raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_FORM})
LOCKED = {
    raw.FPDF_ERR_PASSWORD: "needs a password",
    raw.FPDF_ERR_SECURITY: "is encrypted in a way that cannot be read",
}
# PDFium puts U+0002 for a hyphen at the end of a line, and joins the lines.
CLEANED = dict.fromkeys(set(range(32)) - {ord("\t"), ord("\n")}) | {2: "-\n"}


def read_pdf(context: Context, path: Path, first: int, limit: int) -> ToolResult:
    name = context.name_of(path)
    with PDFIUM, contextlib.closing(opened(path, name)) as document:
        if document.get_formtype() == raw.FORMTYPE_ACRO_FORM:
            document.init_forms()
        pager = Pager(context, name, "page", len(document))
        title = (
            f"[{name}: a PDF of {counted(pager.total, 'page')}. offset and limit count pages; "
            "limit=1 also shows the page as an image.]"
        )
        pages = Pages(context, document, always_pictured=limit == 1)
        excerpt = pager.excerpt(title, first, pages.texts(pager.numbers(first, limit)))
        image = pages.picture() if first <= pages.pictured < excerpt.following else ""
    return ToolResult(text=excerpt.text, image=image)


def opened(path: Path, name: str) -> pypdfium2.PdfDocument:
    try:
        return pypdfium2.PdfDocument(path)
    except pypdfium2.PdfiumError as error:
        if error.err_code in LOCKED:
            fault = f"{LOCKED[error.err_code]}. Ask the user for a copy that is not encrypted"
            raise ToolError(f"{name} is a PDF that {fault}.") from None
        raise ToolError(f"{name} is a damaged or incomplete PDF: no pages can be found in it.") from None


class Pages:
    """The pages of one result, which has room for one image."""

    def __init__(self, context: Context, document: pypdfium2.PdfDocument, always_pictured: bool) -> None:
        self.context = context
        self.document = document
        self.always_pictured = always_pictured
        self.pictured = 0  # the number of the page to show as an image

    def texts(self, numbers: range) -> Iterator[str]:
        for number in numbers:
            try:
                with contextlib.closing(self.document[number - 1]) as page:
                    text = "\n".join([text_of(page), *annotations_of(page)]).strip()
                    pixels = largest_picture(page)
                    wants_picture = self.always_pictured or is_scan_or_drawing(page, text, pixels)
            except pypdfium2.PdfiumError:
                yield f"[page {number}: damaged, and cannot be read]"
                continue
            if not wants_picture:
                remark = ": has a picture" if pixels >= FIGURE_PIXELS else "" if text else ": blank"
                yield f"[page {number}{remark}]\n{text}".strip()
            elif self.context.mask(text) != text:
                yield f"[page {number}: not shown as an image, as it holds a secret]\n{text}"
            elif self.pictured:
                return
            else:
                self.pictured = number
                remark = "also shown as an image" if text else "no text, so shown as an image"
                yield f"[page {number}: {remark}]\n{text}".strip()

    def picture(self) -> str:
        page = self.document[self.pictured - 1]
        scale = RENDERED_SIDE / max(page.get_size())
        with contextlib.closing(page.render(scale=scale)) as bitmap:
            return encoded(bitmap.to_pil().convert("RGB"))


def text_of(page: pypdfium2.PdfPage) -> str:
    return str(page.get_textpage().get_text_bounded()).translate(CLEANED)


def may_hold_pictures(page: pypdfium2.PdfPage) -> bool:
    """A page may have an object for each word, and get_objects is slow to wrap them all."""
    indexes = range(raw.FPDFPage_CountObjects(page))
    objects = map(raw.FPDFPage_GetObject, itertools.repeat(page.raw), indexes)
    return not PICTURE_HOLDERS.isdisjoint(map(raw.FPDFPageObj_GetType, objects))


def largest_picture(page: pypdfium2.PdfPage) -> int:
    """In pixels."""
    if not may_hold_pictures(page):
        return 0
    sizes = (image.get_px_size() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    return max((width * height for width, height in sizes), default=0)


def is_scan_or_drawing(page: pypdfium2.PdfPage, text: str, pixels: int) -> bool:
    if not text:
        return bool(raw.FPDFPage_CountObjects(page) or raw.FPDFPage_GetAnnotCount(page))
    return len(text) <= STAMP_CHARACTERS and pixels >= SCAN_PIXELS


def annotations_of(page: pypdfium2.PdfPage) -> Iterator[str]:
    """Comments and filled-in fields, which are no part of a page's text."""
    form = page.pdf.formenv
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            kind = raw.FPDFAnnot_GetSubtype(annotation)
            if kind == raw.FPDF_ANNOT_WIDGET and form:
                if value := string_from(raw.FPDFAnnot_GetFormFieldValue, form, annotation):
                    yield f"[field {string_from(raw.FPDFAnnot_GetFormFieldName, form, annotation)}: {value}]"
            elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
                if comment := string_from(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"):
                    yield f"[comment: {comment}]"
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def string_from(function: Callable[..., int], *arguments: object) -> str:
    """PDFium is asked twice: for the size, and then to fill a buffer."""
    size = function(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return "\n".join(buffer.raw.decode("utf-16-le", "replace").rstrip("\0").splitlines())
