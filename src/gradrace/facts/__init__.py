"""Everything that gradrace concludes or remarks, as records of facts with their sentences.

The code that finds something out builds a record from numbers and names, and words nothing.
Each record's sentence stands beside its fields here, so this package is the one place to reword.
"""
