//! Decides what becomes of a packet. `ingress`, `egress` and `xdp` are the hooks, `explain` and
//! `promote` are run from user space, and the other files are the steps that they share.

pub mod admit;
pub mod dsr;
pub mod egress;
pub mod explain;
pub mod fast;
pub mod ingress;
pub mod learn;
pub mod owned;
pub mod passing;
pub mod promote;
pub mod reuse;
pub mod transit;
pub mod trial;
pub mod xdp;
