//! What a disk holds, as told by its magic numbers.
//!
//! Every signature fixes at least 32 bits, so that random data, such as ciphertext, has none.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

/// How a disk is wrapped in a file that is not a raw image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    /// An image format, by the name that `qemu-img` has for it.
    Image(&'static str),
    /// A compressed file or an archive, with the command that unpacks it.
    Archive(&'static str),
}

/// A kind of data that has a magic number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    description: &'static str,
    container: Option<Container>,
}

struct Rule {
    offset: usize,
    magic: &'static [u8],
    /// What else the disk's first bytes must satisfy, where the magic number is short.
    confirm: fn(&[u8]) -> bool,
    signature: Signature,
}

const fn known(offset: usize, magic: &'static [u8], description: &'static str) -> Rule {
    Rule { offset, magic, confirm: |_| true, signature: Signature { description, container: None } }
}

impl Rule {
    const fn confirmed_by(self, confirm: fn(&[u8]) -> bool) -> Self {
        Self { confirm, ..self }
    }

    const fn image(mut self, format: &'static str) -> Self {
        self.signature.container = Some(Container::Image(format));
        self
    }

    const fn archive(mut self, command: &'static str) -> Self {
        self.signature.container = Some(Container::Archive(command));
        self
    }

    fn test(&self, bytes: &[u8]) -> Option<Signature> {
        let is_there = bytes.get(self.offset..).is_some_and(|at| at.starts_with(self.magic));
        (is_there && (self.confirm)(bytes)).then_some(self.signature)
    }
}

/// The first rule that matches counts, so a container comes before what it may contain.
const AT_START: &[Rule] = &[
    known(0, b"QFI\xfb\0\0\0\x01", "a qcow image").image("qcow"),
    known(0, b"QFI\xfb", "a qcow2 image").image("qcow2"),
    known(0, b"QED\0", "a QED image").image("qed"),
    known(0, b"KDMV", "a VMDK image").image("vmdk"),
    known(0, b"COWD", "a VMDK image").image("vmdk"),
    known(0, b"\xbe\xba\xfe\xca\0\0\0\0", "a VMDK image").image("vmdk"),
    known(0, b"", "a VMDK descriptor").confirmed_by(is_vmdk_descriptor).image("vmdk"),
    known(0, b"conectix", "a VHD image").image("vpc"),
    known(0, b"vhdxfile", "a VHDX image").image("vhdx"),
    known(64, b"\x7f\x10\xda\xbe", "a VDI image").image("vdi"),
    known(0, b"WithoutFreeSpace", "a Parallels image").image("parallels"),
    known(0, b"WithouFreSpacExt", "a Parallels image").image("parallels"),
    known(0, b"\x1f\x8b\x08", "gzip-compressed data").confirmed_by(is_gzip).archive("gzip -dk"),
    known(0, b"\xfd7zXZ\0", "xz-compressed data").archive("xz -dk"),
    known(0, b"\x28\xb5\x2f\xfd", "zstd-compressed data").archive("zstd -d"),
    // pzstd begins with a skippable frame of four bytes.
    known(0, b"\x50\x2a\x4d\x18\x04\0\0\0", "zstd-compressed data").archive("zstd -d"),
    known(4, b"1AY&SY", "bzip2-compressed data").archive("bzip2 -dk"),
    known(0, b"\x04\x22\x4d\x18", "lz4-compressed data").archive("lz4 -d"),
    known(0, b"\x02\x21\x4c\x18", "lz4-compressed data").archive("lz4 -d"),
    known(0, b"LZIP\x01", "lzip-compressed data").archive("lzip -dk"),
    known(0, b"\x89LZO\0\r\n", "lzop-compressed data").archive("lzop -d"),
    known(0, b"PK\x03\x04", "a zip archive").archive("unzip"),
    known(0, b"7z\xbc\xaf\x27\x1c", "a 7z archive").archive("7z x"),
    known(0, b"Rar!\x1a\x07", "a RAR archive").archive("unrar x"),
    known(257, b"ustar", "a tar or OVA archive").archive("tar -xf"),
    known(0, b"SPDKBLOB", "an SPDK volume store"),
    known(0, b"SPDKRAID", "a member of an SPDK array"),
    known(0, b"VHT-POOL", "a pool"),
    known(0, b"VHTRAID\0", "a member of an array"),
    known(0, b"LUKS\xba\xbe", "a LUKS header"),
    known(3, b"-FVE-FS-", "a BitLocker volume"),
    known(0, b"bluestore block device", "a Ceph OSD"),
    known(512, b"LABELONE", "an LVM physical volume"),
    known(0, MD_MAGIC, "a member of an md array"),
    known(4096, MD_MAGIC, "a member of an md array"),
    known(4120, b"\xc6\x85\x73\xf6\x4e\x1a\x45\xca", "a bcache device"),
    known(4120, b"\xc6\x85\x73\xf6\x66\xce\x90\xa9", "a bcachefs filesystem"),
    // The first name in the list of a ZFS label, after its length.
    known(16404, b"\0\0\0\x07version\0", "a member of a ZFS pool"),
    known(0, b"XFSB", "an XFS filesystem"),
    known(1080, b"\x53\xef", "an ext2, ext3 or ext4 filesystem").confirmed_by(is_ext),
    known(65600, b"_BHRfS_M", "a Btrfs filesystem"),
    known(1024, b"\x10\x20\xf5\xf2", "an F2FS filesystem"),
    known(1024, b"\xe2\xe1\xf5\xe0", "an EROFS filesystem"),
    known(0, b"hsqs", "a SquashFS filesystem"),
    known(32768, b"JFS1", "a JFS filesystem"),
    known(65588, b"ReIsEr", "a ReiserFS filesystem"),
    known(8192, b"OCFSV2", "an OCFS2 filesystem"),
    known(65536, b"\x01\x16\x19\x70", "a GFS2 filesystem"),
    known(66908, b"\x19\x01\x54\x19", "a UFS filesystem"),
    known(1024, b"H+\0\x04", "an HFS+ filesystem"),
    known(32, b"NXSB", "an APFS container"),
    known(3, b"NTFS    ", "an NTFS filesystem"),
    known(3, b"ReFS\0\0\0\0", "a ReFS filesystem"),
    known(3, b"EXFAT   ", "an exFAT filesystem"),
    known(54, b"FAT12   ", "a FAT filesystem"),
    known(54, b"FAT16   ", "a FAT filesystem"),
    known(82, b"FAT32   ", "a FAT filesystem"),
    known(32769, b"CD001", "an ISO 9660 filesystem"),
    known(32769, b"BEA01", "a UDF filesystem"),
    // The magic number of swap space ends the first page, whose size varies.
    known(4086, b"SWAPSPACE2", "swap space"),
    known(16374, b"SWAPSPACE2", "swap space"),
    known(65526, b"SWAPSPACE2", "swap space"),
    known(4086, b"S1SUSPEND", "a hibernated system"),
    known(512, b"EFI PART", "a GPT partition table"),
    known(4096, b"EFI PART", "a GPT partition table"),
    known(510, b"\x55\xaa", "a partition table or boot sector").confirmed_by(is_mbr),
];

const MD_MAGIC: &[u8] = b"\xfc\x4e\x2b\xa9";

/// These rules apply to a file's last `FOOTER` bytes.
const AT_END: &[Rule] = &[
    known(0, b"conectix", "a VHD image").image("vpc"),
    // Before 2004, the footer was a byte shorter.
    known(1, b"conectix", "a VHD image").image("vpc"),
    known(0, b"koly\0\0\0\x04", "a DMG image").image("dmg"),
];
const FOOTER: usize = 512;

/// RFC 1952, 2.3.1: the reserved flags are clear, and the extra flags and the system are known.
fn is_gzip(start: &[u8]) -> bool {
    matches!(start, [_, _, _, 0..32, _, _, _, _, 0 | 2 | 4, 0..=19 | 255, ..])
}

/// The superblock's `s_log_block_size` gives blocks of at most 64 KiB.
fn is_ext(start: &[u8]) -> bool {
    matches!(start.get(1048..1052), Some([0..=6, 0, 0, 0]))
}

/// Each of the four partitions is marked as active or as inactive.
fn is_mbr(start: &[u8]) -> bool {
    (446..510).step_by(16).all(|entry| matches!(start.get(entry), Some(0 | 0x80)))
}

/// A descriptor is text, and its opening comment is optional.
fn is_vmdk_descriptor(start: &[u8]) -> bool {
    let text = start.split(|&byte| byte == 0).next().unwrap_or_default();
    let lines = || text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    let first = lines().find(|line| !line.is_empty() && !line.starts_with(b"#"));
    text.starts_with(b"# Disk DescriptorFile")
        || first.is_some_and(|line| line.starts_with(b"version="))
            && lines().any(|line| line.starts_with(b"createType"))
}

impl Signature {
    /// How many of a disk's first bytes [`find`](Self::find) looks at.
    pub const SPAN: usize = 128 << 10;

    /// Recognises a disk by its first bytes.
    pub fn find(start: &[u8]) -> Option<Self> {
        AT_START.iter().find_map(|rule| rule.test(start))
    }

    /// Recognises a file or block device, which is open for buffered reading, by both of its ends.
    /// A fixed VHD is a raw image with a footer.
    pub fn of_file(mut file: &File) -> io::Result<Option<Self>> {
        let length = file.seek(SeekFrom::End(0))?;
        let mut start = vec![0; usize::try_from(length).unwrap_or(usize::MAX).min(Self::SPAN)];
        file.read_exact_at(&mut start, 0)?;
        let found = Self::find(&start);
        let mut footer = [0; FOOTER];
        if found.and_then(Self::container).is_none()
            && let Some(offset) = length.checked_sub(FOOTER as u64)
        {
            file.read_exact_at(&mut footer, offset)?;
        }
        Ok(AT_END.iter().find_map(|rule| rule.test(&footer)).or(found))
    }

    /// The kind of data, in words that follow "holds".
    pub fn description(self) -> &'static str {
        self.description
    }

    /// How the disk is wrapped, if these bytes are not the disk itself.
    pub fn container(self) -> Option<Container> {
        self.container
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_magic_number_is_within_the_span_and_hidden_by_no_other() {
        for rule in AT_START.iter().filter(|rule| !rule.magic.is_empty()) {
            let mut start = vec![0; Signature::SPAN];
            start[rule.offset..][..rule.magic.len()].copy_from_slice(rule.magic);
            assert_eq!(Signature::find(&start), Some(rule.signature));
        }
    }

    #[test]
    fn a_short_magic_number_amid_noise_is_no_signature() {
        for rule in AT_START.iter().filter(|rule| rule.magic.len() < 4) {
            let mut start = vec![0xa7; Signature::SPAN];
            start[rule.offset..][..rule.magic.len()].copy_from_slice(rule.magic);
            assert_eq!(Signature::find(&start), None, "{:?}", rule.signature);
        }
    }

    #[test]
    fn a_vmdk_descriptor_needs_no_opening_comment() {
        let found = Signature::find(b"# made by hand\r\nversion=1\r\ncreateType=\"vmfs\"\r\n");
        assert_eq!(found.and_then(Signature::container), Some(Container::Image("vmdk")));
        assert_eq!(Signature::find(b"version=1\nname=other\n"), None);
    }
}
