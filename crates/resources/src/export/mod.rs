//! `[export.NAME]`: an NBD server of a bdev, or of a pool's snapshots.

mod offer;
mod running;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;

use bdev::{Bdev, Extent, Info};
use control_api::status::{Details, ExportQueueStatus, ExportStatus};
use engine::topology::access::{Group, Mode};
use engine::topology::settings::Cpus;
use engine::topology::size::Size;
use engine::topology::spec::{Folder, spec};
use engine::topology::value::{Value, Whole, parsed};
use engine::topology::{Name, Problem};
use nbd::{Export, Exports, Server};
use serde_json::Value as Json;

use self::offer::{Single, Snapshots};
use self::running::{Limits, RunningExport, write_count};
use super::bdev::file::OpenFile;
use super::bdev::lvol::OpenVolume;
use super::certificates::Certificates;
use super::device::{Role, SocketKeys};
use super::disk::OnError;
use super::limit::{DiskLimit, keys_of};
use super::pool::OpenPool;
use super::{Context, Kind, PreflightInput, ResourceSpec, Running, SectionKinds, Use};
use crate::{ContextExt, section};

pub(crate) fn kinds() -> SectionKinds {
    let kinds = [Kind::only::<ExportSpec>()];
    SectionKinds::new(section::EXPORT, kinds)
}

spec! {
    struct ExportSpec {
        /// The bdev to serve
        bdev: Option<Name>,
        /// Or a pool, whose snapshots are served under their names as they come and go
        pool: Option<Name>,
        /// With pool: only the snapshots that were taken of this volume
        volume: Option<Name>,
        /// Refuse writes
        read_only: bool = false,
        /// While the storage is full or out of reach: wait, or fail [default: wait]
        on_error: OnError = OnError::Wait,
        /// The Unix socket
        socket: Option<PathBuf>,
        /// Or an address for TCP, such as 192.0.2.1:10809
        listen: Option<Address>,
        /// A folder with server-cert.pem, server-key.pem and ca-cert.pem, to demand TLS
        tls_certificates: Option<PathBuf>,
        /// With TLS: let in only clients that ca-cert.pem has signed for [default: true]
        verify_clients: bool = true,
        /// Allow TCP without TLS, so that anyone who reaches the address has the disk
        plaintext: bool = false,
        /// The most clients at once, from 1 to 256 [default: 16]
        connections: Whole<1, 256, u16> = Whole(16),
        /// The most bytes a second, for all clients together [default: no limit]
        bandwidth: Option<Size>,
        /// Any keys of a limit, and the group to share one with: iops=10000,group=tenant
        limit: DiskLimit = DiskLimit::default(),
        /// The daemon's cores that the export's connections may use [default: any]
        cores: Option<Cpus>,
        /// The group that owns the socket
        socket_group: Option<Group>,
        /// The socket's permissions [default: 0600, or 0660 with a group]
        socket_mode: Option<Mode>,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Address(SocketAddr);

impl Value for Address {
    const PLACEHOLDER: &'static str = "ADDRESS";
    const EXPECTED: &'static str = "an IP address and a port, such as \"192.0.2.1:10809\"";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| text.parse().ok().filter(|it: &SocketAddr| it.port() != 0).map(Self))
    }

    fn write(&self) -> Json {
        self.0.to_string().into()
    }

    fn schema() -> Json {
        engine::topology::schema::text(":[0-9]+")
    }
}

impl ExportSpec {
    fn certificates(&self) -> Option<Certificates<'_>> {
        self.tls_certificates.as_deref().map(Certificates)
    }

    fn single(&self, name: &Name, cx: &Context) -> Result<Single, Problem> {
        let id = section::BDEV.id(name);
        let mut export = Export::new(cx.bdev(name)?).read_only(self.read_only);
        if let Ok(OpenFile { file, .. }) = cx.base(&id) {
            let file = file.clone();
            export = export.extents(move |at| Extent::in_file(&*file, at, file.info().size()));
        }
        let volume = cx.base::<OpenVolume>(&id).ok().and_then(|open| {
            let all = Snapshots { pool: open.pool.clone(), of: None };
            Some((open.volume.as_deref()?.clone(), all))
        });
        Ok(Single { name: name.as_str().to_owned(), export, volume })
    }

    fn check_certificates(&self) -> Result<(), Problem> {
        self.certificates().map_or(Ok(()), |it| it.check_server(self.verify_clients))
    }

    /// The listener that the last daemon had, or else a new one.
    fn tcp_listener(&self, cx: &Context) -> Result<Option<TcpListener>, Problem> {
        let Some(Address(address)) = self.listen else { return Ok(None) };
        if let Some(inherited) = cx.inherited()? {
            return Ok(Some(inherited.into()));
        }
        TcpListener::bind(address).map(Some).map_err(|error| {
            let may_pass = error.kind() != io::ErrorKind::PermissionDenied;
            let cause = format!("cannot listen on {address}: {error}");
            let problem = Problem::new(cause, "give an address of this host, and a free port");
            Problem { may_pass, ..problem.under("listen") }
        })
    }

    fn serve(
        &self,
        exports: impl Exports,
        (limits, tcp_listener): (&Limits, Option<&TcpListener>),
        cx: &Context,
    ) -> Result<Server, Problem> {
        let mut options = (Server::options().name(cx.id.name.as_str()).cores(cx.cores))
            .on_error(self.on_error.into())
            .max_connections(self.connections.0.into())
            .limits(&limits.update(self, cx)?);
        if let Some(certificates) = self.certificates() {
            options = options.tls(certificates.server(self.verify_clients)?);
        }
        let served = match (&cx.socket, tcp_listener) {
            (Some(socket), _) => options.serve_unix(socket.listener()?, exports),
            (None, Some(listener)) => {
                listener.try_clone().and_then(|it| options.serve_tcp(it, exports))
            }
            (None, None) => return Err(Problem::new("the export has no socket", "give one")),
        };
        served.map_err(|error| {
            let remedy = "raise the daemon's limits on threads and open files";
            Problem {
                may_pass: true,
                ..Problem::new(format_args!("cannot start: {error}"), remedy)
            }
        })
    }
}

impl ResourceSpec for ExportSpec {
    fn check(&self) -> Result<(), Problem> {
        let (is_tcp, has_tls) = (self.listen.is_some(), self.tls_certificates.is_some());
        let (key, cause, remedy) = if self.bdev.is_some() == self.pool.is_some() {
            ("bdev", "an export serves a bdev or a pool's snapshots", "give either bdev or pool")
        } else if self.volume.is_some() && self.pool.is_none() {
            ("volume", "this key chooses among a pool's snapshots", "give pool in place of bdev")
        } else if self.socket.is_some() == is_tcp {
            ("socket", "an export listens in one place", "give either socket, or listen for TCP")
        } else if is_tcp && !has_tls && !self.plaintext {
            let remedy = "give tls_certificates, or set plaintext on a network that you trust";
            ("listen", "without TLS, anyone who reaches this address has the disk", remedy)
        } else if self.plaintext && (has_tls || !is_tcp) {
            ("plaintext", "this key is only for TCP without TLS", "remove this key")
        } else if !self.verify_clients && !has_tls {
            ("verify_clients", "this key is only for TLS", "remove this key")
        } else if is_tcp && (self.socket_group.is_some() || self.socket_mode.is_some()) {
            ("listen", "TCP has no group and no mode", "remove socket_group and socket_mode")
        } else if self.bandwidth.is_some_and(|rate| rate < Size(4096)) {
            ("bandwidth", "the rate is too low", "give at least 4KiB")
        } else {
            return Ok(());
        };
        Err(Problem::new(cause, remedy).under(key))
    }

    fn uses(&self) -> Vec<Use> {
        let bdev =
            |name| Use { writes: !self.read_only, ..Use::whole("bdev", section::BDEV.id(name)) };
        let pool = |name| Use::shared("pool", section::POOL.id(name));
        let source = self.bdev.iter().map(bdev).chain(self.pool.iter().map(pool));
        source.chain(self.limit.uses("limit")).collect()
    }

    fn socket(&self) -> Option<SocketKeys<'_>> {
        let (group, mode) = (self.socket_group.as_ref(), self.socket_mode);
        self.socket.as_deref().map(|path| SocketKeys { path, role: Role::Server, group, mode })
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn cores(&self) -> Option<&Cpus> {
        self.cores.as_ref()
    }

    fn preflight(&self, _: &PreflightInput) -> Result<Option<Info>, Problem> {
        self.check_certificates().map(|()| None)
    }

    fn warnings(&self) -> Vec<Problem> {
        Vec::from_iter(self.certificates().and_then(|it| it.exposure("server")))
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let bdev = self.bdev.iter().find_map(|name| cx.bdev(name).ok());
        let writable = bdev.filter(|bdev| !self.read_only && !bdev.info().read_only());
        let write_count = writable.as_deref().and_then(|bdev| write_count(bdev, cx));
        let (limits, tcp_listener) = (Limits::default(), self.tcp_listener(cx)?);
        let parts = (&limits, tcp_listener.as_ref());
        let server = match (&self.bdev, &self.pool) {
            (Some(name), _) => {
                let mut single = self.single(name, cx)?;
                single.export =
                    write_count.iter().cloned().fold(single.export, Export::write_count);
                self.serve(single, parts, cx)?
            }
            (None, Some(name)) => {
                let pool = cx.base::<OpenPool>(&section::POOL.id(name))?.pool.clone();
                let of = self.volume.as_ref().map(|name| name.as_str().to_owned());
                self.serve(Snapshots { pool, of }, parts, cx)?
            }
            (None, None) => {
                return Err(Problem::new("the export serves nothing", "give bdev or pool"));
            }
        };
        let spec = self.clone();
        let control = cx.cores.control().clone();
        Ok(Box::new(RunningExport {
            server,
            control,
            limits,
            spec,
            tcp_listener,
            writable,
            write_count,
        }))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["on_error", "bandwidth", "limit"]
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        if let Some(RunningExport { server, limits, .. }) = cx.own() {
            server.set_on_error(self.on_error.into());
            server.set_limits(&limits.update(self, cx)?);
        }
        Ok(())
    }

    fn status(&self, cx: &Context) -> Details {
        let own = cx.own::<RunningExport>();
        let status = own.map(|own| own.server.status());
        let of = self.volume.as_ref().or(self.pool.as_ref()).map(Name::as_str);
        let path = self.socket.as_ref().map(|path| path.display().to_string());
        let queues = status.iter().flat_map(|status| &status.queues);
        ExportStatus {
            source: match &self.bdev {
                Some(bdev) => bdev.as_str().to_owned(),
                None => format!("snapshots of {}", of.unwrap_or_default()),
            },
            address: path.or(self.listen.map(|it| it.0.to_string())).unwrap_or_default(),
            tls: self.tls_certificates.is_some(),
            read_only: own.map_or(self.read_only, |own| own.writable.is_none()),
            connections: status.as_ref().map_or(0, |status| status.connections),
            queues: queues.map(|&(index, cpu)| ExportQueueStatus { index, cpu }).collect(),
            limit: keys_of(&self.limit),
            last_error: status.and_then(|status| status.last_error),
        }
        .into()
    }
}
