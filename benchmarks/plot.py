"""A run's plot of accuracy against tokens, taken from its report, as a file that stands alone.

python benchmarks/plot.py benchmarks/results/live-test > docs/live-test.svg
"""

import re
import sys
from pathlib import Path

from surefoot.report.page import as_html
from surefoot.report.summary import Summary

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    page = as_html(Summary.of(Path(sys.argv[1])))
    style = re.search(r"<style>(.*?\.c7 .*?\})", page, re.DOTALL)[1]  # what follows the colours is the trace viewer's
    head, body = re.search("<svg(.*?)>(.*?)</svg>", page, re.DOTALL).groups()
    own = "svg { font-family: system-ui, sans-serif; color: var(--ink); background: var(--paper); }"
    print(f'<svg xmlns="http://www.w3.org/2000/svg"{head}><style>{style}\n{own}</style>{body}</svg>')
