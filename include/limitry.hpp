// limitry for C++17 and later: lock-free rate limits and guards, as a header-only wrapper of
// limitry.h.
//
// Handles own the C objects that they wrap, and are move-only. Every const member function is
// thread-safe. A function that does not return a decision throws limitry::Error when it fails. A
// function that returns a decision never throws: on a failure, for example on a moved-from handle,
// the decision is a denial and its status() has the cause.

#ifndef LIMITRY_HPP
#define LIMITRY_HPP

#include "limitry/dispatcher.hpp"
#include "limitry/guard.hpp"
#include "limitry/limiter.hpp"
#include "limitry/logger.hpp"
#include "limitry/middleware.hpp"
#include "limitry/registry.hpp"
#include "limitry/shared.hpp"
#include "limitry/shedder.hpp"

#endif // LIMITRY_HPP
