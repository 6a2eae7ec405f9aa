//! Probes a backend with a TCP connection from the node, which no client can influence.

use std::{io::ErrorKind, time::Duration};

use futures::future::select_ok;
use proxy_common::net::L4Addr;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

/// Each takes up to three sockets.
pub const MOST_AT_ONCE: usize = 128;
const PATIENCE: Duration = Duration::from_secs(1);
/// The kernel would send its second SYN only after a second.
const ATTEMPT_EVERY: Duration = Duration::from_millis(250);

/// Opens a TCP connection to the backend's port, and closes it. A refusal is an answer too, so it
/// serves for UDP, which need not answer at all. Returns `None` if this node could not ask.
pub async fn answers(backend: L4Addr) -> Option<bool> {
    let attempt = async |number: u32| {
        sleep(ATTEMPT_EVERY * number).await;
        // Each has its own time, so that an agent that was held up does not blame the backend.
        let patience = PATIENCE.saturating_sub(ATTEMPT_EVERY * number);
        let outcome = timeout(patience, TcpStream::connect(backend.addr())).await;
        match outcome.map_err(drop)?.map_err(|it| it.kind()) {
            Ok(_) | Err(ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset) => {
                Ok(Some(true))
            }
            Err(ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable) => Err(()),
            Err(_) => Ok(None),
        }
    };
    let attempts = select_ok((0..3).map(|number| Box::pin(attempt(number))));
    attempts.await.map_or(Some(false), |(outcome, _)| outcome)
}
