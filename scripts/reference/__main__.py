from scripts.reference import DOCS, filled

for page in DOCS.rglob("*.md"):
    page.write_text(filled(page.read_text()))
