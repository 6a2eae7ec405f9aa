//! `/healthz`.

use std::net::SocketAddr;

use anyhow::{Context as _, Result};
use axum::{Json, Router, extract::State, http::StatusCode, routing::get};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch};

#[derive(Clone, Copy, Default)]
pub struct Health {
    /// The first sync is in the kernel.
    pub is_synced: bool,
    pub is_node_eligible: bool,
}

pub async fn serve(address: SocketAddr, health: watch::Receiver<Health>) -> Result<()> {
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("listening on {address}"))?;
    let routes = Router::new()
        .route("/healthz", get(healthz))
        .with_state(health);
    Ok(axum::serve(listener, routes).await?)
}

async fn healthz(State(health): State<watch::Receiver<Health>>) -> (StatusCode, Json<Value>) {
    let Health {
        is_synced,
        is_node_eligible,
    } = *health.borrow();
    let code = if is_synced && is_node_eligible {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    (
        code,
        Json(json!({ "healthy": is_synced, "nodeEligible": is_node_eligible })),
    )
}
