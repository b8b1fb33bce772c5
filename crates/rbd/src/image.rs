//! An open image, with a connection to its cluster of its own.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, mem, thread};

use parking_lot::Mutex;

use crate::fence::Holder;
use crate::library::{Handle, Library, Setting};
use crate::presence::Presence;
use crate::{Error, Options};

/// How long closing is waited for, which gives up the image's lock.
const CLOSING: Duration = Duration::from_secs(5);

/// Room for all of librbd's settings, of which there are under a hundred.
const MAX_SETTINGS: c_int = 1024;

/// The settings that hold whatever the configuration file says.
const SETTINGS: [(&str, &str); 4] = [
    // A completed write must outlive the process.
    ("rbd_cache", "false"),
    // A guest could otherwise change the bytes under their checksum, or after a write has ended.
    ("rbd_disable_zero_copy_writes", "true"),
    // A core must not wait.
    ("rbd_non_blocking_aio", "true"),
    // A write that was given up could land after a later one.
    ("rados_osd_op_timeout", "0"),
];

/// Runs `work`, and stops waiting for it after `limit`. librbd waits for its cluster for ever.
pub(crate) fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (sender, receiver) = mpsc::channel();
    let thread = thread::Builder::new().name("rbd".into());
    thread.spawn(move || drop(sender.send(work()))).map_err(Error::Thread)?;
    receiver.recv_timeout(limit).map_err(|_| Error::Timeout(limit))?
}

pub(crate) fn check(status: c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::from_raw_os_error(status.saturating_neg())) } else { Ok(()) }
}

pub(crate) fn text(text: impl AsRef<OsStr>) -> Result<CString, Error> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

/// The text that `fill` puts in a buffer, if it succeeds.
pub(crate) fn filled(fill: impl FnOnce(*mut c_char, usize) -> c_int) -> Option<String> {
    let mut buffer = [0_u8; 256];
    check(fill(buffer.as_mut_ptr().cast(), buffer.len() - 1)).ok()?;
    Some(CStr::from_bytes_until_nul(&buffer).ok()?.to_str().ok()?.to_owned())
}

/// librbd's handles, each of which is null until it is open.
#[derive(Debug)]
pub(crate) struct Handles {
    pub(crate) cluster: Handle,
    pub(crate) pool: Handle,
    /// The newest of `images`.
    image: AtomicPtr<c_void>,
    /// A read-only image is opened anew when it has grown, while calls may still use the last.
    images: Mutex<Vec<Handle>>,
}

// SAFETY: librados and librbd let any thread use a handle, and several at once.
unsafe impl Send for Handles {}
// SAFETY: as above.
unsafe impl Sync for Handles {}

impl Handles {
    fn none() -> Self {
        let (image, images) = Default::default();
        Self { cluster: null_mut(), pool: null_mut(), image, images }
    }

    fn add_image(&self, image: Handle) {
        self.images.lock().push(image);
        self.image.store(image, Ordering::Release);
    }

    fn close(self, library: &Library, holder: Option<Holder>) {
        // SAFETY: each is open if it is not null, and is closed once, after what stands on it.
        unsafe {
            for image in self.images.into_inner() {
                (library.rbd_close)(image);
            }
            holder.inspect(|holder| holder.leave(library, self.pool));
            if !self.pool.is_null() {
                (library.rados_ioctx_destroy)(self.pool);
            }
            if !self.cluster.is_null() {
                (library.rados_shutdown)(self.cluster);
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct Image {
    pub(crate) library: &'static Library,
    pub(crate) handles: Handles,
    pub(crate) name: String,
    /// The image's id. Images of format 1 have none.
    pub(crate) id: Option<String>,
    /// This is set for a read-only image, which Ceph lets anyone remove while it is open.
    pub(crate) presence: Option<Presence>,
    /// This is set while the image names this client as its only writer.
    pub(crate) holder: Mutex<Option<Holder>>,
    pub(crate) is_removed: AtomicBool,
    pub(crate) is_blocklisted: AtomicBool,
    /// Whether librbd knows nothing of later changes to its size.
    is_unwatched: bool,
}

impl Image {
    pub(crate) fn open(options: &Options, pool: &str, name: &str) -> Result<Self, Error> {
        let shown = options.snapshot.as_ref().map_or(name.into(), |it| format!("{name}@{it}"));
        let mut this = Self {
            library: Library::get()?,
            handles: Handles::none(),
            name: shown,
            id: None,
            presence: None,
            holder: Mutex::default(),
            is_removed: false.into(),
            is_blocklisted: false.into(),
            is_unwatched: options.is_read_only() && options.snapshot.is_none(),
        };
        this.connect(options)?;
        // Without that, the first write waits until Ceph has missed the last process.
        if let Some(Err(error)) = options.predecessor.as_ref().map(|it| this.blocklist(it)) {
            tracing::warn!("{error}");
        }
        let (library, handles) = (this.library, &mut this.handles);
        let [pool_name, namespace, name] = [text(pool)?, text(&options.namespace)?, text(name)?];
        let snapshot = options.snapshot.as_ref().map(text).transpose()?;
        let snapshot = snapshot.as_ref().map_or(null(), |it| it.as_ptr());
        let open =
            if options.is_read_only() { library.rbd_open_read_only } else { library.rbd_open };
        let (mut opened, mut image) = (null_mut(), null_mut());
        // SAFETY: the cluster is connected, the texts outlive the calls, and a handle is kept only
        // if its call has succeeded.
        let status = unsafe {
            check((library.rados_ioctx_create)(handles.cluster, pool_name.as_ptr(), &mut opened))
                .map_err(|cause| Error::Pool { name: pool.into(), cause })?;
            handles.pool = opened;
            (library.rados_ioctx_set_namespace)(opened, namespace.as_ptr());
            open(opened, name.as_ptr(), &mut image, snapshot)
        };
        this.check(status)?;
        this.handles.add_image(image);
        // SAFETY: the image is open, and the buffer has that length.
        this.id = filled(|buffer, len| unsafe { (library.rbd_get_id)(image, buffer, len) });
        if options.is_read_only() {
            this.presence = Presence::of(&this, options.snapshot.as_deref());
        } else {
            this.check_overrides()?;
        }
        Ok(this)
    }

    /// Refuses an option that `rbd config` has stored, since that outranks [`SETTINGS`].
    fn check_overrides(&self) -> Result<(), Error> {
        let (library, mut count) = (self.library, MAX_SETTINGS);
        let mut all = Vec::<Setting>::with_capacity(count.unsigned_abs() as usize);
        // SAFETY: the image is open, and there is room for `count`. A call that succeeds has filled
        // in as many as it says, with texts that live until they are cleaned up.
        let overridden = unsafe {
            self.check((library.rbd_config_image_list)(
                self.handle(),
                all.as_mut_ptr(),
                &mut count,
            ))?;
            all.set_len(count.unsigned_abs() as usize);
            let is = |text, ours: &str| CStr::from_ptr(text).to_bytes() == ours.as_bytes();
            let overridden = SETTINGS.into_iter().find(|&(key, value)| {
                all.iter().any(|it| it.source != 0 && is(it.name, key) && !is(it.value, value))
            });
            (library.rbd_config_image_list_cleanup)(all.as_mut_ptr(), count);
            overridden
        };
        overridden.map_or(Ok(()), |(key, value)| {
            Err(Error::Overridden { name: self.name.clone(), key, value })
        })
    }

    fn connect(&mut self, options: &Options) -> Result<(), Error> {
        let (library, user) = (self.library, text(&options.user)?);
        let config = options.config.as_ref().map(text).transpose()?;
        let extra = options.extra_config.as_ref().map(text).transpose()?;
        let mut cluster = null_mut();
        // SAFETY: the texts outlive the calls. A null path means Ceph's usual places.
        unsafe {
            check((library.rados_create)(&mut cluster, user.as_ptr())).map_err(Error::Connect)?;
            self.handles.cluster = cluster;
            let config = config.as_ref().map_or(null(), |it| it.as_ptr());
            let status = (library.rados_conf_read_file)(cluster, config);
            if extra.is_none() || !config.is_null() {
                check(status).map_err(Error::Config)?;
            }
            if let Some(extra) = extra {
                check((library.rados_conf_read_file)(cluster, extra.as_ptr()))
                    .map_err(Error::Config)?;
            }
        }
        // So that an attempt which is no longer waited for comes to an end.
        let seconds = (options.timeout.as_secs() + 1).to_string();
        let more = [("client_mount_timeout", &seconds[..])];
        let settings = SETTINGS.into_iter().chain(more).map(|(key, value)| (key, value.as_ref()));
        for (key, value) in
            settings.chain(options.keyring.iter().map(|it| ("keyring", it.as_os_str())))
        {
            let (key, value) = (text(key)?, text(value)?);
            // SAFETY: as above.
            let status = unsafe { (library.rados_conf_set)(cluster, key.as_ptr(), value.as_ptr()) };
            check(status).map_err(Error::Config)?;
        }
        // SAFETY: the cluster was created.
        check(unsafe { (library.rados_connect)(cluster) }).map_err(Error::Connect)
    }

    pub(crate) fn check(&self, status: c_int) -> Result<(), Error> {
        check(status).map_err(|cause| Error::Image { name: self.name.clone(), cause })
    }

    pub(crate) fn handle(&self) -> Handle {
        self.handles.image.load(Ordering::Acquire)
    }

    /// A name that tells the image from every other in any cluster.
    pub(crate) fn unique_name(&self) -> Option<String> {
        let (library, cluster) = (self.library, self.handles.cluster);
        // SAFETY: the cluster is connected, and the buffer has that length.
        let fsid =
            filled(|buffer, len| unsafe { (library.rados_cluster_fsid)(cluster, buffer, len) });
        Some(format!("{}/{}", fsid?, self.id.as_ref()?))
    }

    fn size_of(&self, image: Handle) -> Result<u64, Error> {
        let mut size = 0;
        // SAFETY: the image is open.
        self.check(unsafe { (self.library.rbd_get_size)(image, &mut size) }).map(|()| size)
    }

    /// The image's size, for which librbd may ask the cluster.
    pub(crate) fn size(&self) -> Result<u64, Error> {
        self.size_of(self.handle())
    }

    /// Finds out whether the image is still there, and takes up its growth.
    pub(crate) fn refresh(&self) -> Result<(), Error> {
        if self.presence.as_ref().is_some_and(|it| self.note_presence(it.check(self)) < 0) {
            return Err(Error::Removed(self.name.clone()));
        }
        let Some(id) = self.id.as_ref().filter(|_| self.is_unwatched) else { return Ok(()) };
        let (library, pool, id, mut image) =
            (self.library, self.handles.pool, text(id)?, null_mut());
        // SAFETY: the pool is open, and the text outlives the call.
        self.check(unsafe {
            (library.rbd_open_by_id_read_only)(pool, id.as_ptr(), &mut image, null())
        })?;
        if self.size_of(image).is_ok_and(|size| self.size().is_ok_and(|old| size != old)) {
            self.handles.add_image(image);
        } else {
            // SAFETY: it was opened above, and nothing else has seen it.
            unsafe { (library.rbd_close)(image) };
        }
        Ok(())
    }

    /// Takes the result of a [`Presence`] check, and returns it.
    pub(crate) fn note_presence(&self, result: c_int) -> c_int {
        self.is_removed.store(result == -libc::ENOENT, Ordering::Relaxed);
        result
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let (library, handles) = (self.library, mem::replace(&mut self.handles, Handles::none()));
        let holder = self.holder.get_mut().take();
        // Nothing is cached, so nothing is lost if this does not end.
        let _ = within(CLOSING, move || {
            handles.close(library, holder);
            Ok(())
        });
    }
}
