#!/bin/sh
# Reads all of its input, and then writes it back.
file=$(mktemp)
cat >"$file"
cat "$file"
rm "$file"
