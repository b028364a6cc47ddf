import json

from benchmarks import report


def test_the_readme_and_the_benchmarks_page_show_the_stored_results():
    for path in report.PAGES:
        text = path.read_text(encoding="utf-8")
        assert "<!-- end -->" in text
        assert report.render_page(text, json.loads(report.RESULTS.read_text())) == text
