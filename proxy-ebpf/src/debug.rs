//! Debug events, through aya-log. The level is a constant at load time, so when they are off the
//! verifier cuts them out of the programs.

use aya_log_ebpf::{
    debug,
    macro_support::{Level, level_enabled},
};
use proxy_common::counter::Counter;

use crate::context::Context;

#[inline(always)]
pub fn opened(cx: &Context) {
    #[inline(never)]
    fn log(cx: &Context) {
        debug!(
            cx,
            "opened [{:i}]:{} to backend [{:i}]:{}",
            cx.key.source.octets,
            cx.key.source_port,
            cx.draft.backend.octets,
            cx.draft.backend_port,
        );
    }
    if level_enabled(Level::Debug) {
        log(cx);
    }
}

#[inline(always)]
pub fn stopped(cx: &Context, reason: Counter) {
    #[inline(never)]
    fn log(cx: &Context, reason: Counter) {
        debug!(
            cx,
            "stopped [{:i}]:{} to [{:i}]:{}: counter {}",
            cx.packet.tuple.source.octets,
            cx.packet.tuple.source_port,
            cx.packet.tuple.destination.octets,
            cx.packet.tuple.destination_port,
            reason as u32,
        );
    }
    if level_enabled(Level::Debug) {
        log(cx, reason);
    }
}
