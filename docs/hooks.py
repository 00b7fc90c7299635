"""A MkDocs hook for links to files of the repository that are not part of the site."""

import re
from pathlib import Path

from mkdocs.plugins import get_plugin_logger

UPWARD_LINK = re.compile(r"(?<!!)\[[^\[\]]+\]\((\.\./[^)#]+)[^)]*\)")


def on_page_markdown(markdown, page, config, files):
    """Show such a link as the file's path in the repository, and check that the file exists."""
    docs = Path(config.docs_dir).resolve()

    def replace(link):
        target = (Path(page.file.abs_src_path).parent / link[1]).resolve()
        if target.is_relative_to(docs):
            return link[0]
        if not target.exists():
            get_plugin_logger("links").warning(f"{page.file.src_uri} links to missing {link[1]}")
        return f"`{target.relative_to(docs.parent).as_posix()}`"

    return UPWARD_LINK.sub(replace, markdown)
