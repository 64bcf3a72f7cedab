#include "base/sha256.h"

#include <string>

#include <gtest/gtest.h>

namespace sluice {
namespace {

Digest digest_of(const std::string& text) { return sha256(std::as_bytes(std::span(text))); }

// The second fills a block too far for its length to fit.
TEST(Sha256, GivesTheDigestsOfFips180) {
  EXPECT_EQ(digest_of("abc"), (Digest{0xba7816bf, 0x8f01cfea, 0x414140de, 0x5dae2223, 0xb00361a3,
                                      0x96177a9c, 0xb410ff61, 0xf20015ad}));
  EXPECT_EQ(digest_of("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            (Digest{0x248d6a61, 0xd20638b8, 0xe5c02693, 0x0c3e6039, 0xa33ce459, 0x64ff2167,
                    0xf6ecedd4, 0x19db06c1}));
  EXPECT_EQ(digest_of(std::string(1'000'000, 'a')),
            (Digest{0xcdc76e5c, 0x9914fb92, 0x81a1c7e2, 0x84d73e67, 0xf1809a48, 0xa497200e,
                    0x046d39cc, 0xc7112cd0}));
}

}  // namespace
}  // namespace sluice
