"""The lesson on gradient descent: one offline page, in English and Chinese."""
