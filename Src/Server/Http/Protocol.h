#pragma once

#include "Server/Http/Call.h"
#include "Server/Http/Connection.h"

namespace keel::server {

/// Reads HTTP requests and writes their answers, until the connection can carry no more.
void speakHttp(Connection& connection, Responder& responder);

}  // namespace keel::server
