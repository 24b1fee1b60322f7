"""The paper's figures and tables, for a corpus or a run."""
