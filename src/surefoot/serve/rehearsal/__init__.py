"""`surefoot audit`: a file's requests go through a proxy of their own, which audits every reply that it cuts."""
