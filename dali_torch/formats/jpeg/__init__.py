"""Cutting a rectangle out of a baseline JPEG without decoding the rest.

Most of a JPEG's decoding time goes on Huffman codes, which can only be read from the start. `seek.build_table` reads
them once and notes where each tile begins. With that table, `cut.cut` splices the bits of a rectangle into a small
valid JPEG, which any decoder turns into the pixels that the whole picture has there.
"""
