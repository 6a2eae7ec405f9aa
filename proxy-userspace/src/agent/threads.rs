//! Runs the parts that block in the kernel, and knows when none is left.

use std::{future::pending, thread};

use anyhow::{Context as _, Result, anyhow};
use tokio::{
    runtime,
    sync::{RwLock, mpsc, oneshot, watch},
};

use crate::model::cluster::Change;

/// Each thread holds this, shared, until it has dropped its part.
static RUNNING: RwLock<()> = RwLock::const_new(());

/// Runs a part on a thread of its own. The future returns its outcome, and dropping the future stops
/// the part where it next waits.
pub fn on_thread<F: Future<Output = Result<()>>>(
    name: &'static str,
    part: impl FnOnce() -> F + Send + 'static,
) -> Result<impl Future<Output = Result<()>>> {
    let running = RUNNING.try_read()?;
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let (mut outcome, ended) = oneshot::channel();
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(move || {
            let result = runtime.block_on(async {
                tokio::select! {
                    biased;
                    () = outcome.closed() => Ok(()),
                    result = part() => result,
                }
            });
            let _ = outcome.send(result);
            drop(runtime);
            drop(running);
        })?;
    Ok(async move {
        let outcome = ended.await.unwrap_or_else(|_| Err(anyhow!("it panicked")));
        // The part at the channel's other end has ended first, and knows why.
        if outcome.as_ref().is_err_and(is_closed_channel) {
            pending::<()>().await;
        }
        outcome.context(name)
    })
}

fn is_closed_channel(error: &anyhow::Error) -> bool {
    error.is::<watch::error::RecvError>() || error.is::<mpsc::error::SendError<Change>>()
}

pub async fn all_ended() {
    drop(RUNNING.write().await);
}
