//! A loop whose body the verifier walks once. It walks every iteration of a plain loop.

use core::{ffi::c_void, ptr};

use aya_ebpf::helpers::bpf_loop;

/// Calls `is_done` with 0, 1 and so on, until it returns `true` or has had `rounds` rounds.
#[inline(always)]
pub fn until<F: FnMut(u32) -> bool>(rounds: u32, mut is_done: F) {
    extern "C" fn round<F: FnMut(u32) -> bool>(number: u32, is_done: &mut F) -> i64 {
        is_done(number).into()
    }
    let callback = round::<F> as *mut c_void;
    // SAFETY: The kernel passes the third argument on to the callback, and only during this call.
    unsafe { bpf_loop(rounds, callback, ptr::from_mut(&mut is_done).cast(), 0) };
}
