//! The commands of bpf(2) that aya does not offer, or only with `CAP_SYS_ADMIN`.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd as _, AsRawFd as _, BorrowedFd, FromRawFd as _, OwnedFd},
        unix::ffi::OsStrExt as _,
    },
    path::Path,
    ptr,
};

use aya_obj::generated::{
    BPF_F_BEFORE, XDP_FLAGS_DRV_MODE,
    bpf_attach_type::{BPF_TCX_EGRESS, BPF_TCX_INGRESS, BPF_XDP},
    bpf_cmd,
    bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS,
};
use nix::libc;

const _: () = assert!(
    size_of::<usize>() == size_of::<u64>(),
    "bpf(2) takes 64-bit addresses"
);

/// # Safety
///
/// `arguments` must be `command`'s, and every address in it valid for what `command` does there.
pub unsafe fn bpf<T>(command: bpf_cmd, arguments: &mut T) -> io::Result<libc::c_long> {
    // SAFETY: As the caller promises.
    match unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as libc::c_int,
            ptr::from_mut(arguments),
            size_of::<T>(),
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

pub fn address<T: ?Sized>(of: *const T) -> usize {
    of.cast::<u8>().expose_provenance()
}

/// # Safety
///
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn bpf_open<T>(command: bpf_cmd, arguments: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: As the caller promises.
    let descriptor = unsafe { bpf(command, arguments) }?;
    // SAFETY: The descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor.try_into().map_err(io::Error::other)?) })
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

fn number(descriptor: BorrowedFd<'_>) -> u32 {
    descriptor.as_raw_fd().cast_unsigned()
}

/// A program's attachment to a hook. It lasts while it is open or pinned.
pub struct Link(OwnedFd);

/// One of a device's two TCX hooks, by the kernel's number for it.
#[derive(Clone, Copy)]
pub enum TcxHook {
    Ingress = BPF_TCX_INGRESS as isize,
    Egress = BPF_TCX_EGRESS as isize,
}

impl Link {
    pub fn open(pin: &Path) -> io::Result<Self> {
        let path = c_path(pin)?;
        // SAFETY: The arguments are the address of a C string and no flags.
        unsafe { bpf_open(bpf_cmd::BPF_OBJ_GET, &mut [address(path.as_ptr()), 0]) }.map(Self)
    }

    /// Puts `program` before all others. Fails with `EINVAL` on a kernel without TCX.
    pub fn first_on(device: u32, hook: TcxHook, program: BorrowedFd<'_>) -> io::Result<Self> {
        Self::create(program, device, hook as u32, BPF_F_BEFORE)
    }

    pub fn native_xdp(device: u32, program: BorrowedFd<'_>) -> io::Result<Self> {
        Self::create(program, device, BPF_XDP as u32, XDP_FLAGS_DRV_MODE)
    }

    fn create(program: BorrowedFd<'_>, device: u32, hook: u32, flags: u32) -> io::Result<Self> {
        // SAFETY: No argument is an address.
        unsafe {
            bpf_open(
                bpf_cmd::BPF_LINK_CREATE,
                &mut [number(program), device, hook, flags],
            )
        }
        .map(Self)
    }

    pub fn pin(&self, pin: &Path) -> io::Result<()> {
        #[repr(C)]
        struct Arguments(usize, [u32; 2]);
        let path = c_path(pin)?;
        let mut arguments = Arguments(address(path.as_ptr()), [number(self.0.as_fd()), 0]);
        // SAFETY: The one address is that of a C string.
        unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut arguments) }.map(drop)
    }

    /// Every packet meets the old program or the new one. Fails if the link is on no hook.
    pub fn switch_to(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: No argument is an address.
        unsafe {
            bpf(
                bpf_cmd::BPF_LINK_UPDATE,
                &mut [number(self.0.as_fd()), number(program)],
            )
        }
        .map(drop)
    }

    /// Takes it off its hook at once. Unpinning does that too, but only some time later.
    pub fn detach(&self) -> io::Result<()> {
        // SAFETY: The one argument is a descriptor.
        unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut number(self.0.as_fd())) }.map(drop)
    }

    /// The index of the device that a TCX or XDP link is on, or 0.
    pub fn device(&self) -> io::Result<u32> {
        #[repr(C)]
        struct Arguments([u32; 2], usize);
        let mut info = [0_u32; 5];
        let length = size_of_val(&info).try_into().map_err(io::Error::other)?;
        let mut arguments = Arguments([number(self.0.as_fd()), length], address(&raw mut info));
        // SAFETY: The one address is that of `length` writable bytes.
        unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut arguments) }?;
        let [.., device] = info;
        Ok(device)
    }
}

/// The IDs of the programs on a TCX hook, in the order in which they run.
pub fn tcx_programs(device: u32, hook: TcxHook) -> io::Result<Vec<u32>> {
    const MOST_PROGRAMS: u32 = 64;
    #[repr(C)]
    struct Arguments {
        target: [u32; 4],
        ids: usize,
        count: u32,
        /// The kernel writes the hook's revision at the end of this.
        rest: [u32; 9],
    }
    let mut ids = vec![0_u32; MOST_PROGRAMS as usize];
    let mut arguments = Arguments {
        target: [device, hook as u32, 0, 0],
        ids: address(ids.as_mut_ptr()),
        count: MOST_PROGRAMS,
        rest: [0; 9],
    };
    // SAFETY: The one address is that of `count` writable IDs.
    unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, &mut arguments) }?;
    ids.truncate(arguments.count as usize);
    Ok(ids)
}

/// Loads a TC program that hands every packet to the next.
pub fn load_placeholder() -> io::Result<OwnedFd> {
    /// `r0 = -1; exit`
    static CODE: [[u8; 8]; 2] = [
        [0xb7, 0, 0, 0, 255, 255, 255, 255],
        [0x95, 0, 0, 0, 0, 0, 0, 0],
    ];
    #[repr(C)]
    struct Arguments([u32; 2], [usize; 2]);
    let addresses = [address(&raw const CODE), address(c"".as_ptr())];
    // SAFETY: The addresses are those of two instructions and of a C string.
    unsafe {
        bpf_open(
            bpf_cmd::BPF_PROG_LOAD,
            &mut Arguments([BPF_PROG_TYPE_SCHED_CLS as u32, 2], addresses),
        )
    }
}

pub fn load_btf(types: &[u8]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Arguments([usize; 2], [u32; 2]);
    let length = types.len().try_into().map_err(io::Error::other)?;
    let mut arguments = Arguments([address(types), 0], [length, 0]);
    // SAFETY: The one address is that of `length` bytes.
    unsafe { bpf_open(bpf_cmd::BPF_BTF_LOAD, &mut arguments) }
}
