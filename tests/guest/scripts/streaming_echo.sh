#!/bin/sh
# Writes its input back as it comes, and never stops reading. A guest's `nc` does not read while it
# is blocked in a write, so with a plain `cat` the two can wait for each other once buffers fill.
file=$(mktemp)
exec 3<&0
cat <&3 >"$file" &
tail --bytes=+1 --follow --sleep-interval=0.05 --pid=$! "$file"
rm "$file"
