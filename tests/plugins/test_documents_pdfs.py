"""A PDF reads as text, by page."""

import io
import re

from harness import KEY
from pdfs import FONTS, lines, pdf
from PIL import Image
from script import call
from test_documents_images import is_near, read, sent

RED_PAGE = "1 0 0 rg 0 0 600 800 re f"


def read_on(request):
    """Does as the last result says."""
    if rest := re.search(r"Read the rest of it in (.+)\]", request.results[-1]):
        return read(rest[1])
    if more := re.search(r"Use offset=(\d+) for more", request.results[-1]):
        return read(request.calls[-1].arguments["path"], offset=int(more[1]))
    return "Done."


def test_offset_and_limit_count_pages(onefold, server):
    onefold.write("报告.pdf", pdf(lines("One", "and a half"), lines("第二页：你好，世界"), "", lines("Four")))
    whole, middle, past = onefold.results(
        [read("报告.pdf"), read("报告.pdf", offset=2, limit=2), read("报告.pdf", offset=5)]
    )
    title, text = whole.split("\n", 1)
    assert title.startswith("[报告.pdf: a PDF of 4 pages.")
    assert text == "[page 1]\nOne\nand a half\n[page 2]\n第二页：你好，世界\n[page 3: blank]\n[page 4]\nFour"
    assert middle == f"{title}\n[page 2]\n第二页：你好，世界\n[page 3: blank]\n[Pages 2-3 of 4. Use offset=4 for more.]"
    assert past == "报告.pdf has 4 pages, and offset counts pages." and sent(server) == []


def test_a_pdf_is_known_by_its_bytes_and_can_be_attached(onefold, server):
    onefold.write("download", pdf(lines("First file")))
    onefold.write("served.pdf", "\ufeffNotice: a stray line from the server\n" + pdf(lines("Second file")))
    assert onefold.run("-p", "Compare @download and @served.pdf").code == 0
    assert re.findall(r"\[page 1\]\n(.+)", server.requests[0].text) == ["First file", "Second file"]


def test_reading_on_gives_every_page_once(onefold):
    onefold.write("long.pdf", pdf(*(lines(f"Mark {number}", *["word " * 15] * 40) for number in range(1, 81))))
    results = onefold.results(read("long.pdf"), *[read_on] * 8)
    assert 1 < len(results) < 9 and "left out" not in "".join(results)
    assert re.findall(r"Mark (\d+)", "".join(results)) == [str(number) for number in range(1, 81)]


def test_a_page_too_long_for_one_result_is_not_lost(onefold):
    onefold.write("poster.pdf", pdf(lines(*(f"Row {number} {'word ' * 60}" for number in range(600))), lines("End")))
    results = onefold.results(read("poster.pdf"), *[read_on] * 8)
    assert "[Pages 1-1 of 2. Use offset=2 for more.]" in results[0]
    assert re.findall(r"Row (\d+)", "".join(results)) == [str(number) for number in range(600)]


def test_each_scanned_page_is_shown_as_an_image(onefold, server):
    first, second = (Image.new("RGB", (850, 1100), colour) for colour in ("red", "blue"))
    scan = io.BytesIO()
    first.save(scan, "PDF", save_all=True, append_images=[second])
    onefold.write("scan.pdf", scan.getvalue())
    results = onefold.results(read("scan.pdf"), read_on)
    assert "[page 1: no text, so shown as an image]" in results[0] and results[1].endswith("shown as an image]")
    red, blue = sent(server)
    assert is_near(red, (99, 99), (255, 0, 0)) and is_near(blue, (99, 99), (0, 0, 255)) and max(red.size) < 2000


def test_a_scan_with_a_stamp_and_a_page_read_alone_are_shown_too(onefold, server):
    picture = f"q 600 0 0 800 0 0 cm BI /W 800 /H 800 /BPC 1 /CS /G ID {'U' * 80_000} EI Q "
    onefold.write("a.pdf", pdf(f"{RED_PAGE} {lines('A chart')}", picture + lines("Scanned with an app")))
    both, alone = onefold.results(read("a.pdf"), read("a.pdf", limit=1))
    assert both.endswith("[page 1]\nA chart\n[page 2: also shown as an image]\nScanned with an app")
    assert "[page 1: also shown as an image]\nA chart" in alone and is_near(sent(server)[1], (600, 900), (255, 0, 0))


def test_a_picture_among_text_is_named(onefold, server):
    picture = f"q 200 0 0 200 0 0 cm BI /W 400 /H 400 /BPC 1 /CS /G ID {'U' * 20_000} EI Q "
    onefold.write("a.pdf", pdf(picture + lines("See the figure")))
    [result] = onefold.results(read("a.pdf"))
    assert result.endswith("[page 1: has a picture]\nSee the figure") and sent(server) == []


def test_a_picture_inside_a_form_is_named(onefold):
    picture = f"200 0 0 200 0 0 cm BI /W 400 /H 400 /BPC 1 /CS /G ID {'U' * 20_000} EI"
    form = f"<< /Subtype /Form /BBox [0 0 200 200] /Length {len(picture)} >>\nstream\n{picture}\nendstream"
    resources = f"/Resources << {FONTS} /XObject << /Figure 3 0 R >> >>"
    onefold.write("a.pdf", pdf(f"/Figure Do {lines('See the figure')}", page=resources, more=[form]))
    [result] = onefold.results(read("a.pdf"))
    assert result.endswith("[page 1: has a picture]\nSee the figure")


def test_a_secret_is_masked_and_its_page_is_not_pictured(onefold, server):
    onefold.write("keys.pdf", pdf(lines(f"Use {KEY} here")))
    [result] = onefold.results(read("keys.pdf", limit=1))
    assert "holds a secret]\nUse " in result and KEY not in result and sent(server) == []


def test_comments_and_filled_fields_are_read(onefold):
    field = "<< /Type /Annot /Subtype /Widget /FT /Tx /T (City) /V (Chengdu) /Rect [9 9 99 30] >>"
    comment = "<< /Type /Annot /Subtype /Text /Contents (Is this right?) /Rect [9 50 30 70] >>"
    parts = {"page": "/Annots [3 0 R 4 0 R]", "root": "/AcroForm << /Fields [3 0 R] >>", "more": [field, comment]}
    onefold.write("form.pdf", pdf(lines("Address"), **parts))
    [result] = onefold.results(read("form.pdf"))
    assert result.endswith("Address\n[field City: Chengdu]\n[comment: Is this right?]")


def test_locked_and_broken_files_are_clear_errors(onefold):
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<01> <01>]"
    onefold.write("locked.pdf", pdf(lines("Hidden"), trailer=lock))
    onefold.write("torn.pdf", pdf(lines("Lost"))[:60])
    onefold.write("holed.pdf", pdf(lines("One"), lines("Two"), lines("Three")).replace(" 5 0 R", " 0 0 R", 1))
    locked, torn, holed = onefold.results([read(f"{name}.pdf") for name in ("locked", "torn", "holed")])
    assert locked.startswith("locked.pdf is a PDF that needs a password.")
    assert torn.startswith("torn.pdf is a damaged or incomplete PDF")
    assert holed.endswith("One\n[page 2: damaged, and cannot be read]\n[page 3]\nThree")


def test_many_reads_at_once_each_get_their_own_pages(onefold):
    for file in range(12):
        onefold.write(f"{file}.pdf", pdf(*(lines(f"File {file}", "中文") for _ in range(60)), RED_PAGE))
    results = onefold.results([call("read_file", path=f"{file}.pdf") for file in range(12)])
    assert [re.findall(r"File (\d+)", result) for result in results] == [[str(file)] * 60 for file in range(12)]
