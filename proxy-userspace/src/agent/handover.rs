//! How two agents on one node take turns, as in a rolling upgrade.
//!
//! They share only the pins' folder, which no other user can open. One holds its [`Lock`]. They
//! also signal their state with locks on single bytes of the folder, which the kernel releases when
//! a process ends.
//!
//! ```text
//! new:  loads ── Waiting ──────────── takes the lock ── syncs ── listens, Serving
//! old:  serves ───────── stops, gives the lock up ── answers health checks ───── idles
//! ```

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::MetadataExt as _,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use nix::{
    fcntl::{FcntlArg, fcntl},
    libc,
};
use tokio::time::sleep;
use tracing::info;

use super::Parts;
use crate::bpf::{migration::Pinned, pins, pins::Lock};

/// How often an agent looks for the other's signs.
const GLANCE: Duration = Duration::from_millis(250);
/// How often one that is about to take over tries the lock.
const EAGER: Duration = Duration::from_millis(5);
const PATIENCE: Duration = Duration::from_mins(1);
/// For the requests that came before the successor began to listen.
const LAST_REQUESTS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sign {
    /// Someone is ready to take the lock.
    Waiting,
    /// The lock's holder has synced, and answers on its ports.
    Serving,
    /// The agent in this mount namespace has been serving. A container has a namespace to itself,
    /// and its probes run there.
    Ready(u32),
}

impl Sign {
    fn ready_here() -> Result<Self> {
        let namespace = fs::metadata("/proc/self/ns/mnt").context("reading /proc/self/ns/mnt")?;
        Ok(Self::Ready(namespace.ino().try_into()?))
    }

    fn as_lock(self, kind: libc::c_int) -> Result<libc::flock> {
        Ok(libc::flock {
            l_type: kind.try_into()?,
            l_whence: libc::SEEK_SET.try_into()?,
            l_start: match self {
                Self::Waiting => 0,
                Self::Serving => 1,
                Self::Ready(namespace) => 2 + i64::from(namespace),
            },
            l_len: 1,
            l_pid: 0,
        })
    }
}

pub struct Handover {
    folder: File,
    raised: BTreeSet<Sign>,
}

impl Handover {
    pub fn open() -> Result<Self> {
        Ok(Self {
            folder: File::open(pins::ROOT).with_context(|| format!("opening {}", pins::ROOT))?,
            raised: BTreeSet::new(),
        })
    }

    /// Takes the lock. Its holder is asked for it once this agent `is_prepared` to do its job.
    pub async fn take_over(
        &mut self,
        mut is_prepared: impl FnMut() -> Result<bool>,
    ) -> Result<Lock> {
        let mut asked_at = None;
        loop {
            if let Some(lock) = self.try_lock()? {
                self.set(Sign::Waiting, false)?;
                return Ok(lock);
            }
            if asked_at.is_none() && is_prepared()? {
                info!("asking the running agent to give way");
                self.set(Sign::Waiting, true)?;
                asked_at = Some(Instant::now());
            }
            ensure!(
                asked_at.is_none_or(|asked_at| asked_at.elapsed() < PATIENCE),
                "another Sluice agent is running on this node, and does not give way: stop it first"
            );
            sleep(if asked_at.is_some() {
                EAGER
            } else {
                GLANCE / 5
            })
            .await;
        }
    }

    pub fn announce_serving(&mut self) -> Result<()> {
        self.set(Sign::Serving, true)?;
        self.set(Sign::ready_here()?, true)
    }

    /// Waits until another agent asks for the lock. It is safe to cancel.
    pub async fn asked(&mut self, lock: &mut Lock) -> Result<()> {
        while !self.sees(Sign::Waiting)? {
            sleep(GLANCE).await;
            lock.renew()?;
            self.renew()?;
        }
        Ok(())
    }

    /// Gives the lock up, and keeps `ports` open until the successor's are. Takes the lock again if
    /// nobody has or wants it, as after a rollback, which removes only the successor.
    pub async fn stand_by(&mut self, lock: Lock, ports: &mut Parts) -> Result<Lock> {
        self.set(Sign::Serving, false)?;
        drop(lock);
        let mut relieved_at = None;
        loop {
            sleep(GLANCE).await;
            if !self.follow_holder()? {
                continue;
            }
            relieved_at =
                (self.sees(Sign::Serving)?).then(|| relieved_at.unwrap_or_else(Instant::now));
            if relieved_at.is_some_and(|relieved_at| relieved_at.elapsed() > LAST_REQUESTS) {
                ports.shutdown().await;
            }
            if relieved_at.is_none()
                && !self.sees(Sign::Waiting)?
                && Pinned::read().is_ok()
                && let Some(lock) = self.try_lock()?
            {
                return Ok(lock);
            }
        }
    }

    fn try_lock(&mut self) -> Result<Option<Lock>> {
        if !self.follow_holder()? {
            return Ok(None);
        }
        // The folder may have been replaced this very moment.
        Ok(Lock::try_acquire()?.filter(|_| pins::is_root(&self.folder)))
    }

    /// Returns false while the lock's holder has not noticed that the folder was removed. It still
    /// writes, though the lock of a new folder would be free.
    fn follow_holder(&mut self) -> Result<bool> {
        if !pins::is_root(&self.folder) && Lock::is_held_on(&self.folder) {
            return Ok(false);
        }
        self.renew().map(|()| true)
    }

    /// Follows the folder if someone has removed it.
    fn renew(&mut self) -> Result<()> {
        if !pins::is_root(&self.folder) {
            pins::prepare()?;
            for sign in std::mem::replace(self, Self::open()?).raised {
                self.set(sign, true)?;
            }
        }
        Ok(())
    }

    fn set(&mut self, sign: Sign, is_raised: bool) -> Result<()> {
        let kind = if is_raised {
            libc::F_RDLCK
        } else {
            libc::F_UNLCK
        };
        fcntl(&self.folder, FcntlArg::F_OFD_SETLK(&sign.as_lock(kind)?))
            .with_context(|| format!("locking {}", pins::ROOT))?;
        if is_raised {
            self.raised.insert(sign);
        } else {
            self.raised.remove(&sign);
        }
        Ok(())
    }

    /// Whether another process has raised `sign`.
    fn sees(&self, sign: Sign) -> Result<bool> {
        let mut lock = sign.as_lock(libc::F_WRLCK)?;
        fcntl(&self.folder, FcntlArg::F_OFD_GETLK(&mut lock))?;
        Ok(libc::c_int::from(lock.l_type) != libc::F_UNLCK)
    }
}

/// Closes ports on which a newer listener has just begun.
pub async fn close(mut ports: Parts) {
    if !ports.is_empty() {
        sleep(LAST_REQUESTS).await;
    }
    ports.shutdown().await;
}

/// `sluice ready`.
pub fn check_ready() -> Result<()> {
    let is_ready = Handover::open()?.sees(Sign::ready_here()?)?;
    ensure!(
        is_ready,
        "no agent in this container has finished its first sync"
    );
    Ok(())
}
