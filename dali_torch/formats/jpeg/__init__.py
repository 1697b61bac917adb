"""Decoding a rectangle of a JPEG without decoding the rest.

Most of a JPEG's decoding time goes on Huffman codes, which can only be read from the start. `seek.build_table` reads
them once and notes where each tile begins. With that table, `crop.decode` decodes the tiles of a rectangle, and
`tiles.pack` hands them to a GPU. `progressive.decode` does without a table. The arithmetic is libjpeg-turbo's, so the
pixels are Pillow's.

An MCU (minimum coded unit) is the group of 8 x 8 blocks that covers 8 or 16 pixels each way. A tile is 32 pixels of one
row of MCUs. The scan is the entropy-coded data, and to unstuff it is to drop the 0 that follows each 0xFF byte.
"""
