#include <iostream>
#include <limitry.hpp>

int main() {
    const limitry::KeyedLimiter users("sliding-window 2/5s");
    for (int i = 0; i < 3; i++) {
        std::cout << (users.check("alice") ? "served" : "refused") << '\n';
    }
}
