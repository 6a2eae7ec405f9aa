//! Runs the parts that block in the kernel, and knows when none is left.

use std::thread;

use anyhow::{Context as _, Result, anyhow};
use tokio::{
    runtime,
    sync::{RwLock, oneshot},
};

/// Each thread holds this, shared, until it has dropped its part.
static RUNNING: RwLock<()> = RwLock::const_new(());

/// Runs a part on a thread of its own. The future gives its outcome, and dropping the future stops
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
        ended
            .await
            .unwrap_or_else(|_| Err(anyhow!("it panicked")))
            .context(name)
    })
}

pub async fn all_ended() {
    drop(RUNNING.write().await);
}
