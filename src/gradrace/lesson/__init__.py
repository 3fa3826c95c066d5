"""The lesson on gradient descent: one offline page, in English and Chinese.

`chapters.py` sets up each chapter's scenes and works out the numbers that its text quotes. The
texts are assets/en.html and assets/zh.html, with formulas in the part of TeX that `mathml.py`
lists. The tests check that both texts have the same placeholders and formulas, that no number is
typed into them, and that each chapter's claims hold.
"""
