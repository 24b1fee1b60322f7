"""The routes under /surefoot/, and the page that shows them."""
