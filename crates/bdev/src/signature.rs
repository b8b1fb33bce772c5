//! What a disk holds, as told by the magic numbers at its start.

/// A kind of data that has a magic number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    offset: usize,
    magic: &'static [u8],
    description: &'static str,
}

const fn known(offset: usize, magic: &'static [u8], description: &'static str) -> Signature {
    Signature { offset, magic, description }
}

const KNOWN: &[Signature] = &[
    known(0, b"SPDKBLOB", "an SPDK volume store"),
    known(0, b"SPDKRAID", "a member of an SPDK array"),
    known(0, b"VHT-POOL", "a pool"),
    known(0, b"VHTRAID\0", "a member of an array"),
    known(0, b"LUKS\xba\xbe", "a LUKS header"),
    known(0, b"QFI\xfb", "a qcow2 image"),
    known(0, b"XFSB", "an XFS filesystem"),
    known(512, b"LABELONE", "an LVM physical volume"),
    known(1080, b"\x53\xef", "an ext2, ext3 or ext4 filesystem"),
    known(4096, b"\xfc\x4e\x2b\xa9", "a member of an md array"),
    known(65600, b"_BHRfS_M", "a Btrfs filesystem"),
    known(510, b"\x55\xaa", "a partition table or boot sector"),
];

impl Signature {
    /// How many of a disk's first bytes [`find`](Self::find) looks at.
    pub const SPAN: usize = 128 << 10;

    /// Recognises a disk by its first bytes.
    pub fn find(start: &[u8]) -> Option<Self> {
        let is_there =
            |it: &&Self| start.get(it.offset..).is_some_and(|at| at.starts_with(it.magic));
        KNOWN.iter().find(is_there).copied()
    }

    /// What it is, in words that follow "holds".
    pub fn description(self) -> &'static str {
        self.description
    }
}
