//! Requests to the API server, under the names that client-go gives them.

use std::{
    task::{Context, Poll},
    time::Instant,
};

use futures::future::BoxFuture;
use hyper::{Request, Response};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};
use tower::{Layer, Service};

use super::add;

const BUCKETS: [f64; 12] = [
    0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0,
];

type Label = (&'static str, String);

#[derive(Clone)]
pub struct ApiMetrics {
    host: String,
    requests: Family<[Label; 3], Counter>,
    duration: Family<[Label; 2], Histogram>,
}

impl ApiMetrics {
    pub fn register(registry: &mut Registry, server: &hyper::Uri) -> Self {
        // Without the user and password that a URL may have.
        let authority = server
            .authority()
            .map_or("", |authority| authority.as_str());
        let host = authority.rsplit('@').next().unwrap_or_default();
        let histograms: Family<_, Histogram> =
            Family::new_with_constructor(|| Histogram::new(BUCKETS));
        Self {
            host: host.to_owned(),
            requests: add(
                registry,
                "rest_client_requests",
                "Requests to the API server",
                Family::default(),
            ),
            duration: add(
                registry,
                "rest_client_request_duration_seconds",
                "How long the API server took to start its answer",
                histograms,
            ),
        }
    }
}

impl<S> Layer<S> for ApiMetrics {
    type Service = Measured<S>;

    fn layer(&self, inner: S) -> Measured<S> {
        Measured {
            inner,
            metrics: self.clone(),
        }
    }
}

pub struct Measured<S> {
    inner: S,
    metrics: ApiMetrics,
}

impl<S, In, Out> Service<Request<In>> for Measured<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let ApiMetrics {
            host,
            requests,
            duration,
        } = self.metrics.clone();
        let (method, start) = (request.method().to_string(), Instant::now());
        let response = self.inner.call(request);
        Box::pin(async move {
            let response = response.await;
            let code = match &response {
                Ok(response) => response.status().as_str().to_owned(),
                Err(_) => "<error>".to_owned(),
            };
            let labels = [("host", host.clone()), ("verb", method.clone())];
            duration
                .get_or_create(&labels)
                .observe(start.elapsed().as_secs_f64());
            requests
                .get_or_create(&[("code", code), ("host", host), ("method", method)])
                .inc();
            response
        })
    }
}
