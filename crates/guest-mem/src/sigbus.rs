//! Survives `SIGBUS` in a file mapping.
//!
//! Whoever shares the file can cut it short, and its filesystem can run out of space. The handler
//! marks the mapping, then replaces it with anonymous pages so that the access can finish. In
//! that order, a thread that touched a replacement page always sees the mark afterwards.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::{fmt, io, ptr};

use parking_lot::Mutex;

type Rescuer = Box<dyn Fn(usize) -> bool + Send + Sync>;

/// One guarded range. The handler cannot lock, so slots are reused and never freed.
#[derive(Debug, Default)]
struct Slot {
    /// Odd while the range is being changed, so that the handler never mixes two ranges.
    version: AtomicUsize,
    start: AtomicUsize,
    len: AtomicUsize,
    tripped: AtomicBool,
    /// The rescuer is null, or kept alive by a [`Rescue`].
    rescuer: AtomicPtr<Rescuer>,
    next: OnceLock<&'static Slot>,
}

impl Slot {
    fn set(&self, start: usize, len: usize) {
        self.version.fetch_add(1, SeqCst);
        self.start.store(start, SeqCst);
        self.len.store(len, SeqCst);
        TRIPPED.fetch_sub(self.tripped.swap(false, SeqCst).into(), SeqCst);
        self.version.fetch_add(1, SeqCst);
    }

    /// This slot's range, if it holds `address`.
    fn around(&self, address: usize) -> Option<(usize, usize)> {
        let version = self.version.load(SeqCst);
        let (start, len) = (self.start.load(SeqCst), self.len.load(SeqCst));
        let stable = version.is_multiple_of(2) && version == self.version.load(SeqCst);
        (stable && address.wrapping_sub(start) < len).then_some((start, len))
    }
}

struct Registry {
    /// Where the next new slot is linked.
    tail: &'static OnceLock<&'static Slot>,
    free: Vec<&'static Slot>,
}

static FIRST: OnceLock<&'static Slot> = OnceLock::new();
static REGISTRY: Mutex<Registry> = Mutex::new(Registry { tail: &FIRST, free: Vec::new() });
static REPLACED: OnceLock<libc::sigaction> = OnceLock::new();

/// How many slots are tripped.
static TRIPPED: AtomicUsize = AtomicUsize::new(0);

/// Whether any guard [is tripped](Guard::is_tripped), which spares asking each.
#[inline]
pub(crate) fn is_any_tripped() -> bool {
    std::sync::atomic::compiler_fence(SeqCst);
    TRIPPED.load(SeqCst) > 0
}

/// Keeps a range registered with the handler.
#[derive(Debug)]
pub(crate) struct Guard(&'static Slot);

impl Guard {
    /// # Safety
    ///
    /// The range is a whole mapping that outlives the guard and may be replaced by zeros.
    pub(crate) unsafe fn new(start: *mut u8, len: usize) -> io::Result<Self> {
        let mut registry = REGISTRY.lock();
        if REPLACED.get().is_none() {
            install()?;
        }
        let slot = registry.free.pop().unwrap_or_else(|| {
            let slot = *registry.tail.get_or_init(|| Box::leak(Box::default()));
            registry.tail = &slot.next;
            slot
        });
        slot.set(start as usize, len);
        Ok(Self(slot))
    }

    #[inline]
    pub(crate) fn is_tripped(&self) -> bool {
        // The access that is being judged must not be moved below this load.
        std::sync::atomic::compiler_fence(SeqCst);
        self.0.tripped.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.set(0, 0);
        self.0.rescuer.store(ptr::null_mut(), SeqCst);
        REGISTRY.lock().free.push(self.0);
    }
}

/// Survives `SIGBUS` in a mapping that its owner made, and would rather lose a page at a time.
pub struct Rescue {
    /// Declared first, so that the handler forgets the rescuer before that is freed.
    _guard: Guard,
    _rescuer: Box<Rescuer>,
}

impl Rescue {
    /// Has `rescuer` called with the offset of each fault. It returns true if it has made the
    /// access possible; otherwise the whole range is replaced by zeros.
    ///
    /// # Safety
    ///
    /// The range is a whole mapping that outlives this and may be replaced by zeros. `rescuer`
    /// does only what is safe in a signal handler.
    pub unsafe fn new(
        start: *mut u8,
        len: usize,
        rescuer: impl Fn(usize) -> bool + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let rescuer: Box<Rescuer> = Box::new(Box::new(rescuer));
        // SAFETY: the caller's promise.
        let guard = unsafe { Guard::new(start, len)? };
        guard.0.rescuer.store(ptr::from_ref(&*rescuer).cast_mut(), SeqCst);
        Ok(Self { _guard: guard, _rescuer: rescuer })
    }
}

impl fmt::Debug for Rescue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rescue").finish_non_exhaustive()
    }
}

fn install() -> io::Result<()> {
    // SAFETY: all zeros is a valid `sigaction`.
    let [mut ours, mut replaced]: [libc::sigaction; 2] = unsafe { std::mem::zeroed() };
    ours.sa_sigaction = on_sigbus as *const () as usize;
    ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
    // SAFETY: both pointers are valid, and the handler does only what is safe in one.
    if unsafe { libc::sigaction(libc::SIGBUS, &ours, &mut replaced) } != 0 {
        return Err(io::Error::last_os_error());
    }
    REPLACED.get_or_init(|| replaced);
    Ok(())
}

type InfoHandler = extern "C" fn(i32, *mut libc::siginfo_t, *mut c_void);

extern "C" fn on_sigbus(signal: i32, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, which has an address if the kernel raised it.
    let address = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr() as usize) };
    if address.is_some_and(detach) {
        return;
    }
    let replaced = REPLACED.get().map(|action| (action.sa_sigaction, action.sa_flags));
    // SAFETY: the replaced handler is called with the signature that its flags declare.
    // With no earlier handler, the signal is raised again and takes its default course.
    unsafe {
        match replaced {
            None | Some((libc::SIG_DFL | libc::SIG_IGN, _)) => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            Some((handler, flags)) if flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, InfoHandler>(handler)(signal, info, context);
            }
            Some((handler, _)) => std::mem::transmute::<usize, extern "C" fn(i32)>(handler)(signal),
        }
    }
}

/// Replaces the guarded mapping that holds `address`, if there is one.
fn detach(address: usize) -> bool {
    let mut slots = std::iter::successors(FIRST.get(), |slot| slot.next.get());
    let Some((slot, (start, len))) = slots.find_map(|slot| Some((slot, slot.around(address)?)))
    else {
        return false;
    };
    // SAFETY: the faulting thread keeps the range alive, and with it the rescuer.
    if unsafe { slot.rescuer.load(SeqCst).as_ref() }.is_some_and(|rescue| rescue(address - start)) {
        return true;
    }
    // The count rises first, so that no slot is ever tripped and not counted.
    TRIPPED.fetch_add(1, SeqCst);
    TRIPPED.fetch_sub(slot.tripped.swap(true, SeqCst).into(), SeqCst);
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the range's owner allowed this, and the faulting thread keeps the range alive.
    unsafe { libc::mmap(start as *mut c_void, len, protection, flags, -1, 0) != libc::MAP_FAILED }
}
