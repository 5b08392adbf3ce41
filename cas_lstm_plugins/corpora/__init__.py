"""Reading text, subwords, and the corpora that we can fetch or generate. Free of torch and fairseq."""
