//! A set-top-box backend whose three heavy endpoints are limited for each user.

use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use limitry::{Guard, Key, LimitLayer, Priority, Registry, ShedderLayer};
use reqwest::{Client, Url};
use tokio::signal::unix::{SignalKind, signal};

const USAGE: &str = "usage: mos-rust [--listen ADDR] [--rules FILE] [--backend URL]";
const JSON: &str = "application/json";

struct Backend {
    url: Url,
    client: Client,
    guard: Guard,
}

impl Backend {
    /// Calls the backend through the guard. If that fails, responds with an empty list.
    async fn fetch_response(&self) -> Response {
        let fetch = async {
            let response = self.client.get(self.url.clone()).send().await?;
            response.error_for_status()?.bytes().await.map(Some)
        };
        let fetched = self.guard.call_async(fetch).await;
        match fetched.or_else(|error| self.guard.fall_back(error, |_error| Ok(None))) {
            Ok(Some(body)) => ([(CONTENT_TYPE, JSON)], body).into_response(),
            _ => ([("content-type", JSON), ("x-fallback", "1")], "[]").into_response(),
        }
    }
}

/// Returns the key in `X-User-Id`, which an authenticating proxy is assumed to set. Text keys and
/// addresses never share a count, so a user cannot exhaust an address's limit by using it as a
/// name.
fn get_user_key(request: &Parts) -> Option<Key<'_>> {
    let id = request
        .headers
        .get("x-user-id")
        .filter(|id| !id.is_empty())?;
    Some(Key::Bytes(id.as_bytes()))
}

/// Returns the user's plan from `X-Plan`, which an authenticating proxy is assumed to set.
fn get_plan_name(request: &Parts) -> Option<&str> {
    request.headers.get("x-plan")?.to_str().ok()
}

fn build_router(registry: Registry, backend: Option<Arc<Backend>>) -> Router {
    let shedder = registry
        .has_load_shedder("server")
        .then(|| ShedderLayer::new(registry.load_shedder("server")).with_tenant(get_user_key));
    let mut router = Router::new();
    for name in ["adlist", "app_recommend", "screens"] {
        let backend = backend.clone();
        let mut endpoint = get(async move || match &backend {
            Some(backend) => backend.fetch_response().await,
            None => (
                [(CONTENT_TYPE, JSON)],
                format!(r#"["{name}-1","{name}-2"]"#),
            )
                .into_response(),
        });
        if let Some(shedder) = &shedder {
            endpoint = endpoint.route_layer(shedder.clone());
        }
        let mut limit =
            LimitLayer::keyed_by(registry.limit(name), get_user_key).with_plan(get_plan_name);
        if let Ok(site) = registry.require_limit("site") {
            limit = limit.and(LimitLayer::keyed_by_owned(site, |_| Some("everyone")));
        }
        router = router.route(&format!("/v2/mos/{name}"), endpoint.route_layer(limit));
    }
    let mut metrics = get(async move || {
        (
            [(CONTENT_TYPE, Registry::METRICS_CONTENT_TYPE)],
            registry.metrics(),
        )
    });
    if let Some(shedder) = shedder {
        metrics = metrics.route_layer(shedder.with_priority(|_| Priority::High));
    }
    router.route("/metrics", metrics)
}

async fn serve() -> Result<(), Box<dyn Error>> {
    let mut arguments = pico_args::Arguments::from_env();
    let address = arguments
        .opt_value_from_str("--listen")?
        .unwrap_or("127.0.0.1:8080".to_owned());
    let rules: Option<String> = arguments.opt_value_from_str("--rules")?;
    let url: Option<Url> = arguments.opt_value_from_str("--backend")?;
    if !arguments.finish().is_empty() || url.as_ref().is_some_and(|url| !url.has_host()) {
        return Err(USAGE.into());
    }

    let registry = rules.map_or_else(
        || Registry::new(include_str!("../rules.toml")),
        Registry::watch,
    )?;
    let backend = match url {
        Some(url) => Some(Backend {
            url,
            client: Client::builder().build()?,
            guard: registry.guard("backend"),
        }),
        None => None,
    };
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let shutdown_signal = async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let router = build_router(registry.clone(), backend.map(Arc::new));
    axum::serve(
        listener,
        router.into_make_service_with_connect_info::<SocketAddr>(),
    )
    .with_graceful_shutdown(shutdown_signal)
    .await?;
    // Closing sends the last requests' settlements and permit releases to Redis.
    registry.close();
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    env_logger::init_from_env(env_logger::Env::default().default_filter_or("info"));
    match serve().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
