//! Debian's kernel and its modules.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::cache;
use super::debian::{Apt, run, tool};

const PACKAGE: &str = "linux-image-amd64";

// Fields of the setup header, from the kernel's Documentation/arch/x86/boot.rst.
const SETUP_SECTS: usize = 0x1f1;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

pub(super) struct Kernel {
    root: PathBuf,
    release: String,
}

impl Kernel {
    pub(super) fn find() -> Result<Self> {
        Self::at(cache::find(PACKAGE)?)
    }

    fn at(root: PathBuf) -> Result<Self> {
        let modules = fs::read_dir(root.join("lib/modules"))?.next().context("no modules")??;
        Ok(Self { release: modules.file_name().to_string_lossy().into_owned(), root })
    }

    pub(super) fn fetch() -> Result<()> {
        cache::fill(PACKAGE, |root| {
            let apt = Apt::update()?;
            apt.unpack(&[apt.resolve(PACKAGE)?], root)?;
            if !root.join("lib").exists() {
                std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
            }
            let kernel = Self::at(root.to_owned())?;
            run(tool("depmod", [Path::new("-b"), root, Path::new(&kernel.release)])?)?;
            let image = fs::read(root.join(format!("boot/vmlinuz-{}", kernel.release)))?;
            let payload = payload(&image).context("the kernel is no bzImage")?;
            Ok(fs::write(kernel.elf(), decompress(payload)?)?)
        })
    }

    /// The kernel as an ELF file. Booting that skips seconds of emulated decompression.
    pub(super) fn elf(&self) -> PathBuf {
        self.root.join("vmlinux")
    }

    /// The contents of the modules `names` and of those they need, in loading order.
    pub(super) fn modules(&self, names: &[String]) -> Result<Vec<Vec<u8>>> {
        let mut modprobe = tool("modprobe", ["--config", "/dev/null", "--show-depends", "--all"])?;
        modprobe.arg("--dirname").arg(&self.root).args(["--set-version", &self.release]);
        modprobe.args(names);
        let listing = run(modprobe)?;
        let mut paths = Vec::new();
        for path in listing.lines().filter_map(|line| line.trim_end().strip_prefix("insmod ")) {
            if !paths.contains(&path) {
                paths.push(path);
            }
        }
        let load = |path: &str| {
            let bytes = fs::read(path)?;
            if path.ends_with(".ko") { Ok(bytes) } else { decompress(&bytes) }
        };
        paths.into_iter().map(load).collect()
    }
}

/// The compressed kernel inside a bzImage.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let field = |at| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let setup_len = (usize::from(*image.get(SETUP_SECTS)?) + 1) * 512;
    // The payload ends with its unpacked size, which is no part of the stream.
    let len = field(PAYLOAD_LENGTH)?.checked_sub(size_of::<u32>())?;
    image.get(setup_len + field(PAYLOAD_OFFSET)?..)?.get(..len)
}

fn decompress(bytes: &[u8]) -> Result<Vec<u8>> {
    let name = if bytes.starts_with(b"\xfd7zXZ") { "xz" } else { "zstd" };
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, bytes)?;
    let output = tool(name, [Path::new("-dc"), file.path()])?.output()?;
    ensure!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}
