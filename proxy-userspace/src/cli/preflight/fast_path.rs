//! The level of the fast path that this node would get.

use anyhow::Result;
use proxy_common::node::{FastPath, FastPathBlockers};

use super::{Findings, warnings_or};
use crate::{cli::as_agent::block_on, fast_path::rules, node::tuning::ipsec::IpsecWatcher};

/// That level, and why if it is less than the one `wanted`. It needs a runtime.
pub fn level(wanted: FastPath) -> Result<(FastPath, Option<String>)> {
    if wanted != FastPath::OFF
        && IpsecWatcher::new()?
            .look()?
            .contains(FastPathBlockers::IPSEC)
    {
        let reason = "the node has IPsec policies".to_owned();
        return Ok((FastPath::OFF, Some(reason)));
    }
    if wanted == FastPath::POLICY
        && let Some(rule) = rules::obstacle().unwrap_or_else(|error| Some(format!("{error:#}")))
    {
        let reason = format!("new flows take the kernel path: {rule}");
        return Ok((FastPath::ESTABLISHED, Some(reason)));
    }
    Ok((wanted, None))
}

pub(super) fn check(wanted: FastPath) -> Result<Findings> {
    let (level, reason) = block_on(async { level(wanted) })?;
    let (level, wanted) = (level.name(), wanted.name());
    let warning = reason.map(|reason| format!("{level} and not {wanted}, because {reason}"));
    Ok(warnings_or(&format!("{level}, as configured"), warning))
}
