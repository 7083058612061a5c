"""Private: layers and autograd tools built on the ops. They import no Hugging Face library."""
