//! Two Linux bridges, each with a TAP device and one end of a VXLAN tunnel.
//!
//! The kernel does all of its work within a write to a TAP device. So one thread that writes and
//! reads stands where vhost-net's would, with no ring to serve and its frames already in the cache.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rig::net::Namespace;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::FRAME_BYTES;

const BURST: usize = 64;

/// One namespace cannot have a VNI twice on one UDP port, so each end has its own port.
const SET_UP: &str = "
    for key in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $key ] || echo 0 >$key; done
    for own in 1 2; do
        other=$((3 - own))
        ip link add br$own type bridge mcast_snooping 0
        ip link add vx$own master br$own type vxlan id 1 dstport 478$own noudpcsum nolearning
        bridge fdb append 00:00:00:00:00:00 dev vx$own dst 127.0.0.$other port 478$other
        bridge fdb add 02:00:00:00:00:0$other dev vx$own dst 127.0.0.$other port 478$other
        ip link set tap$own master br$own
        for link in br$own vx$own tap$own; do
            ip link set $link addrgenmode none; ip link set $link up
        done
    done";

pub(super) struct Bridges {
    taps: [File; 2],
    _home: Namespace,
}

fn open_tap(name: &str) -> Result<File> {
    let tap = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    let mut request = [0; size_of::<libc::ifreq>()];
    let flags = u16::try_from(libc::IFF_TAP | libc::IFF_NO_PI)?.to_ne_bytes();
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..flags.len()].copy_from_slice(&flags);
    // SAFETY: the call touches only the request, which has the kernel's size.
    let result = unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    ensure!(result == 0, "making {name}: {}", io::Error::last_os_error());
    Ok(tap)
}

impl Bridges {
    pub(super) fn new(home: Namespace) -> Result<Self> {
        let inside = File::open(format!("/proc/{}/ns/net", home.id()))?;
        let open = move || -> Result<_> {
            move_into_link_name_space(
                std::os::fd::AsFd::as_fd(&inside),
                Some(LinkNameSpaceType::Network),
            )
            .context("entering a namespace takes root")?;
            Ok([open_tap("tap1")?, open_tap("tap2")?])
        };
        let taps = std::thread::spawn(open).join().ok().context("a thread panicked")??;
        home.run(SET_UP)?;
        Ok(Self { taps, _home: home })
    }

    /// Sends bursts each way for `time`, and counts the frames that arrive.
    pub(super) fn mpps(&self, time: Duration) -> Result<f64> {
        let frames = [(1, 2), (2, 1)].map(|(from, to)| {
            let mut frame = vec![2, 0, 0, 0, 0, to, 2, 0, 0, 0, 0, from, 0x88, 0xb5];
            frame.resize(FRAME_BYTES.into(), 0);
            frame
        });
        let (start, mut received, mut buffer) = (Instant::now(), 0_u32, [0; 2048]);
        while start.elapsed() < time {
            for (nth, frame) in frames.iter().enumerate() {
                (0..BURST).try_for_each(|_| (&self.taps[nth]).write_all(frame))?;
                while let Ok(len) = (&self.taps[1 - nth]).read(&mut buffer) {
                    received += u32::from(len == frame.len());
                }
            }
        }
        ensure!(received > 0, "no frames cross the kernel's tunnel");
        Ok(f64::from(received) / start.elapsed().as_secs_f64() / 1e6)
    }
}
